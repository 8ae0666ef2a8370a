"""What the source shows of the items of a module's plain containers."""

from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.sites import is_target
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import children

_STATEFUL = inference.MODULE_CLASSES | inference.VARIABLE_CLASSES
_LISTS = cst.List | cst.ListComp
_DICTS = cst.Dict | cst.DictComp
_CONTAINERS = _LISTS | _DICTS | cst.Tuple

_Entry = tuple[cst.BaseExpression | None, cst.BaseExpression]
"""An item's key, if it has one, and the item."""


def proved(rewrite: Rewrite) -> Iterator[tuple[cst.Attribute, str]]:
    """Without an audit, the attributes that only seem to hold state are reported."""
    source = rewrite.source
    own: dict[tuple[cst.ClassDef, str], list[cst.Attribute]] = defaultdict(list)
    for owner, node in inference.self_attributes(source):
        own[owner, node.attr.value].append(node)
    outside: dict[str, list[cst.Attribute]] = defaultdict(list)
    for node in source.nodes(cst.Attribute) if own else ():
        if inference.last_name(node.value) != "self":
            outside[node.attr.value].append(node)
    for (_, name), nodes in own.items():
        uses = [*nodes, *outside[name]]
        for target in (node for node in nodes if is_target(source, node)):
            display, entries = _contents(source, target, uses)
            leaves = [leaf for _, item in entries for leaf in _leaves(item)]
            if display and any(inference.is_instance(source, leaf, _STATEFUL) for leaf in leaves):
                yield target, _kind(display, entries)
            elif not _is_audited(rewrite, target) and (
                (isinstance(display, _CONTAINERS) and any(map(_takes_rngs, leaves)))
                or (not rewrite.evidence and _seems_stateful(rewrite, target, uses, leaves))
            ):
                problem = f"self.{name} seems to hold modules; only an audit can tell"
                fix = "if it comes to hold modules or arrays, assign compat.data(...) here"
                rewrite.note(target, Code.PLAIN_CONTAINER, problem, fix)


def _contents(
    source: Source, target: cst.Attribute, uses: list[cst.Attribute]
) -> tuple[cst.CSTNode | None, list[_Entry]]:
    """The container or None that is assigned, and what the file puts into it or in its place."""
    value = inference.assigned_value(source, target)
    display = value and (inference.definition(source, value) or value)
    if isinstance(display, cst.Name) and display.value == "None":
        later = (use for use in uses if _may_follow(source, use, target))
        values = filter(None, (inference.assigned_value(source, use) for use in later))
        return display, [(None, value) for value in values]
    if value is None or not isinstance(display, _CONTAINERS):
        return None, []
    holders: list[cst.CSTNode] = [*uses]
    if binding := inference.sole_binding(source, value):
        holders += [access.node for access in binding.references]
    added = (entry for holder in holders for entry in _added_entries(source, holder))
    return display, [*_entries(display), *added]


def _may_follow(source: Source, later: cst.Attribute, first: cst.Attribute) -> bool:
    """Not if `later` is in another branch of an `if`, or comes first in the same function."""
    if source.enclosing(later, cst.FunctionDef) is not source.enclosing(first, cst.FunctionDef):
        return True
    block = next(node for node in source.ancestors(first) if isinstance(node, cst.BaseSuite))
    return block in source.ancestors(later) and source.span(first) < source.span(later)


def _seems_stateful(
    rewrite: Rewrite,
    target: cst.Attribute,
    uses: list[cst.Attribute],
    leaves: list[cst.BaseExpression],
) -> bool:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    is_empty = isinstance(value, _CONTAINERS) and not _entries(value)
    if is_empty and rewrite.neighbours.is_filled_from_outside(target.attr.value):
        return True
    if not any(shows_state(source, use) for use in uses):
        return False
    is_known = value and (
        _is_flaxs(source, value) or inference.is_instance(source, value, _STATEFUL)
    )
    are_functions = leaves and all(_is_function(source, leaf) for leaf in leaves)
    return not (is_known or are_functions or isinstance(source.parent(target), cst.AugAssign))


def _is_flaxs(source: Source, value: cst.BaseExpression) -> bool:
    return isinstance(value, cst.Call) and source.api_name(value.func) is not None


def _is_function(source: Source, node: cst.BaseExpression) -> bool:
    is_own = isinstance(inference.definition(source, node) or node, cst.FunctionDef | cst.Lambda)
    return is_own or any(source.paths(node))


def _is_audited(rewrite: Rewrite, target: cst.Attribute) -> bool:
    evidence = rewrite.evidence
    return evidence is not None and bool(
        evidence.at(evidence.report.containers, *rewrite.source.name_position(target))
    )


def _entries(display: cst.CSTNode) -> list[_Entry]:
    if isinstance(display, cst.ListComp):
        return [(None, display.elt)]
    if isinstance(display, cst.DictComp):
        return [(display.key, display.value)]
    assert isinstance(display, cst.List | cst.Tuple | cst.Dict)
    return [(getattr(element, "key", None), element.value) for element in display.elements]


def _added_entries(source: Source, container: cst.CSTNode) -> list[_Entry]:
    """What `container.append(item)` or `container[key] = item` adds."""
    use = source.parent(container)
    if isinstance(use, cst.Attribute) and use.attr.value in ("append", "insert", "extend"):
        call = inference.call_of(source, use)
        item = call.args[-1].value if call and call.args else None
        if use.attr.value == "extend":
            return _entries(item) if isinstance(item, _CONTAINERS) else []
        return [(None, item)] if item else []
    if isinstance(use, cst.Subscript) and use.value is container:
        item, index = inference.assigned_value(source, use), use.slice[0].slice
        return [(index.value, item)] if item and isinstance(index, cst.Index) else []
    return []


def _leaves(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(node, cst.IfExp):
        return [*_leaves(node.body), *_leaves(node.orelse)]
    if isinstance(node, _CONTAINERS):
        return [leaf for _, item in _entries(node) for leaf in _leaves(item)]
    return [node]


def _kind(display: cst.CSTNode, entries: list[_Entry]) -> str:
    if any(isinstance(item, _CONTAINERS) for _, item in entries):
        return "other"
    if isinstance(display, _DICTS):
        named = all(isinstance(key, cst.SimpleString | cst.FormattedString) for key, _ in entries)
        return "dict" if named else "other"
    return "list" if isinstance(display, _LISTS) else "other"


def _takes_rngs(node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Call) and any(
        isinstance(name, cst.Name) and name.value == "rngs"
        for argument in node.args
        for name in (argument.keyword, argument.value)
    )


def shows_state(source: Source, use: cst.Attribute) -> bool:
    """Whether this use treats the items as modules or Variables, or makes them arrays."""
    if isinstance(value := inference.assigned_value(source, use), _LISTS | _DICTS):
        makers = (node.func for node in _below(value) if isinstance(node, cst.Call))
        return any(path.startswith("jax.numpy.") for f in makers for path in source.paths(f))
    parent = source.parent(use)
    if isinstance(parent, cst.Subscript) and parent.value is use:
        return _is_used_as_node(source, parent)
    if not isinstance(parent, cst.For | cst.CompFor | cst.Arg | cst.Attribute):
        return False
    chain = [use, *source.ancestors(use)]
    loops = (n for n in chain if isinstance(n, cst.For | cst.CompFor) and n.iter in chain)
    if (loop := next(loops, None)) is None:
        return False
    items = {node.value for node in _below(loop.target) if isinstance(node, cst.Name)}
    body = loop if isinstance(loop, cst.For) else source.parent(loop)
    names = (node for node in _below(body) if isinstance(node, cst.Name) and node.value in items)
    return any(_is_used_as_node(source, name) for name in names)


def _below(node: cst.CSTNode) -> list[cst.CSTNode]:
    found = [node]
    for part in found:
        found += children(part)
    return found


def _is_used_as_node(source: Source, item: cst.CSTNode) -> bool:
    parent = source.parent(item)
    if isinstance(parent, cst.Attribute):
        return parent.value is item and parent.attr.value == "value"
    return inference.call_of(source, item) is not None
