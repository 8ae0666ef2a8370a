"""Recognise the places in one file that rely on a Flax 0.10 Optimizer holding its model."""

import re

import libcst as cst
from libcst import metadata

from compat._tools.api_names import OPTIMIZER, Origin
from compat._tools.migrate import inference
from compat._tools.migrate.imports import root_name
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.report import OptimizerRecord
from compat._tools.sites import Form, SourceSite
from compat._tools.source import Source

_OPTIMIZER_CLASS = frozenset({OPTIMIZER})


def last_name(node: cst.CSTNode | None) -> str | None:
    """`optimizer` for `optimizer`, `self.optimizer` and `optimizer[i]`."""
    while isinstance(node, cst.Subscript):
        node = node.value
    if isinstance(node, cst.Attribute):
        node = node.attr
    return node.value if isinstance(node, cst.Name) else None


def is_hidden(rewrite: Rewrite, name: str) -> bool:
    return name in re.findall(r"\w+", rewrite.hidden_code)


def is_plain_constructor(site: SourceSite) -> bool:
    is_call = (site.name, site.origin, site.form) == (OPTIMIZER, Origin.NNX, Form.CALL)
    return is_call and not any(argument.star for argument in site.arguments)


def old_update_call(source: Source, node: cst.Attribute) -> cst.Call | None:
    """The call, if `node` is the function in `x.update(grads)` or `x.update(grads=grads)`."""
    call = inference.call_of(source, node)
    if node.attr.value != "update" or call is None or any(a.star == "*" for a in call.args):
        return None
    keywords = {argument.keyword.value for argument in call.args if argument.keyword}
    count = len(inference.positional(call.args)) + len(keywords & {"model", "grads"})
    first = call.args[0].keyword if call.args else None
    return call if count == 1 and (first is None or first.value == "grads") else None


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


def likely_old_uses(rewrite: Rewrite) -> list[cst.Attribute]:
    """The uses worth a note. This goes by names too, so nothing is rewritten on its word."""
    source = rewrite.source
    audited = audited_uses(rewrite)
    return [
        use
        for use in possible_old_uses(source)
        if use in audited or is_declared_optimizer(source, use.value) or _looks_old(source, use)
    ]


def _looks_old(source: Source, use: cst.Attribute) -> bool:
    origin = inference.definition(source, use.value)
    cls: cst.CSTNode | None = origin.func if isinstance(origin, cst.Call) else None
    if isinstance(origin, cst.Param) and origin.annotation:
        cls = origin.annotation.annotation
    if cls and isinstance(inference.definition(source, cls), cst.ClassDef):
        return False  # An optimizer class of the program's own.
    is_named_so = re.search(r"(^|_)opt(im|imizer)?$", last_name(use.value) or "")
    return bool(is_named_so and (use.attr.value == "model" or old_update_call(source, use)))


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
