"""What the source shows of the items of a module's plain containers."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import STATEFUL_CLASSES, is_target, last_name
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.source import Source, remembered

_Lists = ast.List | ast.ListComp
_Dicts = ast.Dict | ast.DictComp
_Container = _Lists | _Dicts | ast.Tuple


class _Entry(NamedTuple):
    key: ast.expr | None
    item: ast.expr


class _Contents(NamedTuple):
    """What some entries amount to. An attribute's uses are summed up once, for all its classes."""

    has_state: bool = False
    takes_rngs: bool = False
    has_functions: bool = False
    has_others: bool = False
    """Items that are not surely functions."""
    is_nested: bool = False
    has_other_keys: bool = False
    """Than strings."""

    def joined(self, *others: "_Contents") -> "_Contents":
        return _Contents(*map(any, zip(self, *others, strict=True)))


def proved(rewrite: Rewrite) -> Iterator[tuple[ast.Attribute, str]]:
    """Without an audit, the attributes that only seem to hold state are reported."""
    source, evidence = rewrite.source, rewrite.evidence
    for (owner, name), nodes in inference.self_attributes(source).items():
        for target in filter(is_target, nodes):
            display, contents = _contents(source, owner, target)
            is_audited = evidence and evidence.containers.at(source.name_position(target))
            if contents.has_state:
                yield target, _kind(display, contents)
            elif not is_audited and (
                (isinstance(display, _Container) and contents.takes_rngs)
                or (not evidence and _seems_stateful(rewrite, owner, target, contents))
            ):
                problem = f"self.{name} seems to hold modules; only an audit can tell"
                fix = "if it comes to hold modules or arrays, assign compat.data(...) here"
                rewrite.note(target, Code.PLAIN_CONTAINER, problem, fix)


def _uses(source: Source, owner: ast.ClassDef | None, name: str) -> list[ast.Attribute]:
    """Each `self.name` in the class. For None, each `x.name` for any other `x`."""
    if owner:
        return inference.self_attributes(source)[owner, name]
    return [node for node in source.attributes(name) if last_name(node.value) != "self"]


def _contents(
    source: Source, owner: ast.ClassDef, target: ast.Attribute
) -> tuple[ast.AST | None, _Contents]:
    """The container or None that is assigned, and what the file puts into it or in its place."""
    value = inference.assigned_value(source, target)
    display = value and inference.resolved(source, value)
    if inference.is_constant(display, None):
        later = [
            use for use in _uses(source, owner, target.attr) if _may_follow(source, use, target)
        ]
        return display, _assigned(source, later).joined(_assigned_outside(source, target.attr))
    if not isinstance(display, _Container):
        return None, _Contents()
    added = (_added(source, cls, target.attr) for cls in (owner, None))
    return display, _filled(source, display, inference.bound_once(source, value)).joined(*added)


@remembered
def _filled(source: Source, display: _Container, name: Symbol | None) -> _Contents:
    """As it is written, and with what is added to it under its own name."""
    reads = source.scopes.reads(name) if name else []
    added = (entry for read in reads for entry in _added_entries(source, read))
    return _summed_up(source, [*_entries(display), *added])


@remembered
def _added(source: Source, owner: ast.ClassDef | None, name: str) -> _Contents:
    uses = _uses(source, owner, name)
    return _summed_up(source, [entry for use in uses for entry in _added_entries(source, use)])


def _assigned(source: Source, uses: list[ast.Attribute]) -> _Contents:
    values = filter(None, (inference.assigned_value(source, use) for use in uses))
    return _summed_up(source, [_Entry(None, value) for value in values])


@remembered
def _assigned_outside(source: Source, name: str) -> _Contents:
    return _assigned(source, _uses(source, None, name))


def _summed_up(source: Source, entries: list[_Entry]) -> _Contents:
    leaves = [leaf for _, item in entries for leaf in _leaves(item)]
    are_functions = [inference.is_function(source, leaf) for leaf in leaves]
    return _Contents(
        has_state=any(inference.is_instance(source, leaf, STATEFUL_CLASSES) for leaf in leaves),
        takes_rngs=any(map(_takes_rngs, leaves)),
        has_functions=any(are_functions),
        has_others=not all(are_functions),
        is_nested=any(isinstance(item, _Container) for _, item in entries),
        has_other_keys=not all(_is_text(key) for key, _ in entries),
    )


def _is_text(node: ast.expr | None) -> bool:
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Constant) and isinstance(node.value, str)
    )


def _may_follow(source: Source, later: ast.Attribute, first: ast.Attribute) -> bool:
    """Not if `later` is in another branch of an `if`, or comes first in the same function."""
    if source.enclosing(later, ast.FunctionDef) is not source.enclosing(first, ast.FunctionDef):
        return True
    return source.surely_precedes(source.statement(first), later)


def _seems_stateful(
    rewrite: Rewrite, owner: ast.ClassDef, target: ast.Attribute, contents: _Contents
) -> bool:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    is_empty = isinstance(value, _Container) and not _entries(value)
    if is_empty and rewrite.neighbours.is_filled_from_outside(target.attr):
        return True
    is_flaxs = isinstance(value, ast.Call) and source.api_name(value.func) is not None
    is_known = is_flaxs or inference.is_instance(source, value, STATEFUL_CLASSES)
    are_functions = contents.has_functions and not contents.has_others
    if is_known or are_functions or isinstance(source.parent(target), ast.AugAssign):
        return False
    return any(_any_shows_state(source, cls, target.attr) for cls in (owner, None))


@remembered
def _any_shows_state(source: Source, owner: ast.ClassDef | None, name: str) -> bool:
    return any(shows_state(source, use) for use in _uses(source, owner, name))


def _entries(display: _Container) -> list[_Entry]:
    if isinstance(display, ast.ListComp):
        return [_Entry(None, display.elt)]
    if isinstance(display, ast.DictComp):
        return [_Entry(display.key, display.value)]
    if isinstance(display, ast.Dict):
        return list(map(_Entry, display.keys, display.values))
    return [_Entry(None, e.value if isinstance(e, ast.Starred) else e) for e in display.elts]


def _added_entries(source: Source, container: ast.expr) -> list[_Entry]:
    """What `container.append(item)` or `container[key] = item` adds."""
    use = source.parent(container)
    if isinstance(use, ast.Attribute) and use.attr in ("append", "insert", "extend"):
        items = Arguments.of(inference.call_of(source, use)).values[-1:]
        if use.attr == "extend":
            return [e for item in items if isinstance(item, _Container) for e in _entries(item)]
        return [_Entry(None, item) for item in items]
    if isinstance(use, ast.Subscript) and use.value is container:
        item = inference.assigned_value(source, use)
        return [_Entry(use.slice, item)] if item and not isinstance(use.slice, ast.Slice) else []
    return []


def _leaves(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [*_leaves(node.body), *_leaves(node.orelse)]
    if isinstance(node, _Container):
        return [leaf for _, item in _entries(node) for leaf in _leaves(item)]
    return [node]


def _kind(display: ast.AST | None, contents: _Contents) -> str:
    if contents.is_nested:
        return "other"
    if isinstance(display, _Dicts):
        return "other" if contents.has_other_keys else "dict"
    return "list" if isinstance(display, _Lists) else "other"


def _takes_rngs(node: ast.expr) -> bool:
    arguments = Arguments.of(node if isinstance(node, ast.Call) else None)
    is_passed = any(
        isinstance(value, ast.Name) and value.id == "rngs" for value in arguments.values
    )
    return is_passed or "rngs" in arguments.named


def shows_state(source: Source, use: ast.Attribute) -> bool:
    """Whether this use treats the items as modules or Variables, or makes them arrays."""
    if isinstance(value := inference.assigned_value(source, use), _Lists | _Dicts):
        makers = (node.func for node in ast.walk(value) if isinstance(node, ast.Call))
        return any(path.startswith("jax.numpy.") for f in makers for path in source.paths(f))
    parent = source.parent(use)
    if isinstance(parent, ast.Subscript) and parent.value is use:
        return _is_used_as_node(source, parent)
    is_argument = isinstance(
        parent, ast.Call | ast.keyword | ast.Starred
    ) and not inference.call_of(source, use)
    if not is_argument and not isinstance(parent, ast.For | ast.comprehension | ast.Attribute):
        return False
    chain = [use, *source.ancestors(use)]
    loops = (n for n in chain if isinstance(n, ast.For | ast.comprehension) and n.iter in chain)
    if (loop := next(loops, None)) is None:
        return False
    items = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    body = loop if isinstance(loop, ast.For) else source.parent(loop)
    names = (node for node in ast.walk(body) if isinstance(node, ast.Name) and node.id in items)
    return any(_is_used_as_node(source, name) for name in names)


def _is_used_as_node(source: Source, item: ast.expr) -> bool:
    parent = source.parent(item)
    if isinstance(parent, ast.Attribute):
        return parent.attr == "value"
    return inference.call_of(source, item) is not None
