"""Recognise the places in one file that rely on a Flax 0.10 Optimizer holding its model."""

import ast
from collections import defaultdict
from collections.abc import Iterable

from compat._tools.api_names import OPTIMIZER, Origin
from compat._tools.findings.report import OptimizerRecord
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.syntax.inference import last_name
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source, root_name
from compat._tools.syntax.tree import in_source_order

_OPTIMIZER_CLASS = frozenset({OPTIMIZER})


def is_plain_constructor(site: SourceSite) -> bool:
    is_call = (site.name, site.origin, site.form) == (OPTIMIZER, Origin.NNX, Form.CALL)
    return is_call and not site.arguments.has_star


def is_flax_class(source: Source, node: ast.expr) -> bool:
    """Whether `node` is `nnx.Optimizer` or `nnx.Optimizer[Model]`."""
    return source.nnx_name(node.value if isinstance(node, ast.Subscript) else node) == OPTIMIZER


def subclass_at(source: Source, site: SourceSite) -> ast.ClassDef | None:
    """The class that has the site as a base."""
    base = source.parent(site.node)
    base = base if isinstance(base, ast.Subscript) else site.node
    cls = source.parent(base)
    return cls if isinstance(cls, ast.ClassDef) and base in cls.bases else None


def count_update_arguments(call: ast.Call) -> int | None:
    """How many of the model and the gradients an `update` is given. None if a `*` hides that."""
    arguments = Arguments.of(call)
    count = len(arguments.unnamed) + len(arguments.named.keys() & {"model", "grads"})
    return None if arguments.hides_positions else count


def old_update_call(source: Source, node: ast.Attribute) -> ast.Call | None:
    """The call, if `node` is the function in `x.update(grads)` or `x.update(grads=grads)`."""
    call = inference.call_of(source, node)
    if node.attr != "update" or call is None or count_update_arguments(call) != 1:
        return None
    return call if call.args or call.keywords[0].arg == "grads" else None


def plain_update_call(source: Source, node: ast.Attribute) -> ast.Call | None:
    """The same, if Optax gets no extra argument that could be a tree or a function of one."""
    call = old_update_call(source, node)
    return call if call and all(k.arg in ("grads", "value") for k in call.keywords) else None


def possible_old_uses(source: Source) -> list[ast.Attribute]:
    """Each `x.model` and `x.update` that is not plainly the later `x.update(model, grads)`."""
    found = source.attributes("model")
    for node in source.attributes("update"):
        call = inference.call_of(source, node)
        if call is None or Arguments.of(call).has_star or old_update_call(source, node):
            found.append(node)
    return in_source_order(found)


def is_declared_optimizer(source: Source, node: ast.expr) -> bool:
    return inference.is_instance(source, node, _OPTIMIZER_CLASS)


class Renamings:
    """The names that one object gets through `b = a` and `f(a)`.

    The first argument of any `f` goes by the name `f(0)`, which links calls to other files' `def`s.
    """

    def __init__(self) -> None:
        self._later: dict[str | None, set[str | None]] = defaultdict(set)

    def add(self, source: Source) -> None:
        for assign in source.unordered(ast.Assign):
            self._later[last_name(assign.value)].update(map(last_name, assign.targets))
        for call in source.unordered(ast.Call):
            arguments = Arguments.of(call)
            for index, value in enumerate(arguments.positional):
                self._later[last_name(value)].add(f"{last_name(call.func)}({index})")
            for name, value in arguments.named.items():
                self._later[last_name(value)].add(name)
        for function in source.unordered(ast.FunctionDef):
            names = [parameter.arg for parameter in parameters(function)]
            cls = source.enclosing(function, ast.ClassDef)
            called = cls.name if cls and function.name == "__init__" else function.name
            for index, name in enumerate(names[1:] if names[:1] in (["self"], ["cls"]) else names):
                self._later[f"{called}({index})"].add(name)

    def aliases(self, names: Iterable[str | None]) -> set[str]:
        """The names, and all that their objects get later."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            if (name := pending.pop()) and name not in found:
                found.add(name)
                pending += self._later.get(name, ())
        return found


def audited_uses(rewrite: Rewrite) -> dict[ast.Attribute, list[OptimizerRecord]]:
    """Each `x.update` and `x.model` that the audit saw, with the optimizers that reached it."""
    source, evidence = rewrite.source, rewrite.evidence
    if evidence is None:
        return {}
    found = {}
    for node in possible_old_uses(source):
        seen = evidence.optimizer_uses.at(source.name_position(node))
        if records := [evidence.optimizer_of(use) for use in seen if use.kind == node.attr]:
            found[node] = records
    return found


def model_name(rewrite: Rewrite, node: ast.Attribute) -> str | None:
    """An expression that is the model at this use, for every optimizer that reached it."""
    source, evidence = rewrite.source, rewrite.evidence
    assert evidence is not None
    seen = [
        u for u in evidence.optimizer_uses.at(source.name_position(node)) if u.kind != "carrier"
    ]

    def symbol_of(name: str) -> Symbol | None:
        return source.scopes.look_up(name.partition(".")[0], source.scopes.scope(node))

    def is_global(name: str) -> bool:
        return (symbol := symbol_of(name)) is not None and symbol.scope is source.module

    # Another caller may pass another optimizer, whose model is not that global.
    optimizer = source.symbol(root_name(node))
    is_passed = optimizer is not None and isinstance(optimizer.bindings[0].node, ast.arg)
    for name in sorted(seen[0].model_names, key=is_global):
        if (
            all(name in use.model_names for use in seen)
            and all(part.isidentifier() for part in name.split("."))
            and symbol_of(name)
            and not (is_passed and is_global(name))
            and name != f"{source.text(node.value)}.model"
        ):
            return name
    return None
