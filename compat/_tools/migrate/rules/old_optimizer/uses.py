"""Recognise the places in one file that rely on a Flax 0.10 Optimizer holding its model."""

import re
from collections.abc import Iterable, Iterator

import libcst as cst
from libcst import metadata

from compat._tools.api_names import OPTIMIZER, Origin
from compat._tools.findings.report import OptimizerRecord
from compat._tools.migrate.editing.imports import root_name
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.inference import last_name
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source

_OPTIMIZER_CLASS = frozenset({OPTIMIZER})

Renaming = tuple[str | None, str | None]


def is_hidden(rewrite: Rewrite, name: str) -> bool:
    return name in re.findall(r"\w+", rewrite.hidden_code)


def is_plain_constructor(site: SourceSite) -> bool:
    is_call = (site.name, site.origin, site.form) == (OPTIMIZER, Origin.NNX, Form.CALL)
    return is_call and not any(argument.star for argument in site.arguments)


def is_flax_class(source: Source, node: cst.CSTNode) -> bool:
    """Whether `node` is `nnx.Optimizer` or `nnx.Optimizer[Model]`."""
    return source.nnx_name(node.value if isinstance(node, cst.Subscript) else node) == OPTIMIZER


def subclass_at(source: Source, site: SourceSite) -> cst.ClassDef | None:
    """The class that has the site as a base."""
    cls = source.enclosing(site.node, cst.ClassDef)
    return cls if cls and source.enclosing(site.node, cst.Arg) in cls.bases else None


def count_update_arguments(call: cst.Call) -> int | None:
    """How many of the model and the gradients an `update` is given. None if a `*` hides that."""
    if any(argument.star == "*" for argument in call.args):
        return None
    named = sum(last_name(argument.keyword) in ("model", "grads") for argument in call.args)
    return len(inference.positional(call.args)) + named


def old_update_call(source: Source, node: cst.Attribute) -> cst.Call | None:
    """The call, if `node` is the function in `x.update(grads)` or `x.update(grads=grads)`."""
    call = inference.call_of(source, node)
    if node.attr.value != "update" or call is None or count_update_arguments(call) != 1:
        return None
    return call if last_name(call.args[0].keyword) in (None, "grads") else None


def plain_update_call(source: Source, node: cst.Attribute) -> cst.Call | None:
    """The same, if Optax gets no extra argument that could be a tree or a function of one."""
    call = old_update_call(source, node)
    return call if call and all(last_name(a.keyword) == "value" for a in call.args[1:]) else None


def possible_old_uses(source: Source) -> list[cst.Attribute]:
    """Each `x.model` and `x.update` that is not plainly the later `x.update(model, grads)`."""
    uses = []
    for node in source.nodes(cst.Attribute):
        call = inference.call_of(source, node)
        is_unclear = call is None or any(argument.star for argument in call.args)
        is_update = node.attr.value == "update" and (is_unclear or old_update_call(source, node))
        if is_update or node.attr.value == "model":
            uses.append(node)
    return uses


def is_declared_optimizer(source: Source, node: cst.CSTNode) -> bool:
    return inference.is_instance(source, node, _OPTIMIZER_CLASS)


def renamings(source: Source) -> Iterator[Renaming]:
    """The pairs of names for one object that `b = a` and `f(a)` make.

    The first argument of any `f` goes by the name `f(0)`, which links calls to other files' `def`s.
    """
    for assign in source.nodes(cst.Assign):
        yield from ((last_name(assign.value), last_name(t.target)) for t in assign.targets)
    for call in source.nodes(cst.Call):
        for index, value in enumerate(inference.positional(call.args)):
            yield last_name(value), f"{last_name(call.func)}({index})"
        yield from ((last_name(a.value), last_name(a.keyword)) for a in call.args if a.keyword)
    for function in source.nodes(cst.FunctionDef):
        names = [parameter.name.value for parameter in inference.parameters(function)]
        cls = source.enclosing(function, cst.ClassDef)
        called = cls.name if cls and function.name.value == "__init__" else function.name
        for index, name in enumerate(names[1:] if names[:1] in (["self"], ["cls"]) else names):
            yield f"{called.value}({index})", name


def aliases(names: Iterable[str | None], pairs: set[Renaming]) -> set[str]:
    """The names, and all that the objects get through `pairs`."""
    found = set(filter(None, names))
    while more := {new for old, new in pairs if new and old in found} - found:
        found |= more
    return found


def audited_uses(rewrite: Rewrite) -> dict[cst.Attribute, list[OptimizerRecord]]:
    """Each `x.update` and `x.model` that the audit saw, with the optimizers that reached it."""
    evidence = rewrite.evidence
    if evidence is None:
        return {}
    found = {}
    for node in possible_old_uses(rewrite.source):
        position = rewrite.source.name_position(node)
        records = [
            record
            for record in evidence.report.optimizers
            if any(use.kind == node.attr.value for use in evidence.at(record.uses, *position))
        ]
        if records:
            found[node] = records
    return found


def model_name(rewrite: Rewrite, node: cst.Attribute) -> str | None:
    """An expression that is the model at this use, for every optimizer that reached it."""
    source, evidence = rewrite.source, rewrite.evidence
    assert evidence is not None
    all_uses = (use for record in evidence.report.optimizers for use in record.uses)
    uses = [u for u in evidence.at(all_uses, *source.name_position(node)) if u.kind != "carrier"]

    def is_global(name: str) -> bool:
        bindings = source.scope(node)[name.partition(".")[0]]
        return any(isinstance(binding.scope, metadata.GlobalScope) for binding in bindings)

    # Another caller may pass another optimizer, whose model is not that global.
    is_passed = any(
        isinstance(getattr(binding, "node", None), cst.Param)
        for binding in source.bindings(root_name(node))
    )
    for name in sorted(uses[0].model_names, key=is_global):
        parts = name.split(".")
        if (
            all(name in use.model_names for use in uses)
            and all(part.isidentifier() for part in parts)
            and parts[0] in source.scope(node)
            and not (is_passed and is_global(name))
            and name != f"{source.text(node.value)}.model"
        ):
            return name
    return None
