"""The parents and the order of a module's nodes, from one walk over their fields.

LibCST's visitors build every node anew, so each of their passes takes longer than parsing.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import libcst as cst

_NODE_TYPES = frozenset(
    cls for cls in vars(cst).values() if isinstance(cls, type) and issubclass(cls, cst.CSTNode)
)
_BLOCKS = {cst.Module, cst.IndentedBlock}
_TEXT_TYPES = frozenset(
    c for c in _NODE_TYPES if c.__name__.endswith(("SimpleString", "StringText"))
)

_fields_by_type: dict[type, list[str]] = {}


class Tree:
    """`SimpleWhitespace` and `Newline`, half of all nodes, are left out.

    Nodes are looked up by `id`, because their own hash is a slow Python method.
    """

    def __init__(self, module: cst.Module) -> None:
        self.module = module
        self.parents: dict[int, cst.CSTNode] = {}
        self.by_type: dict[type, list[Any]] = defaultdict(list)
        self.lines: dict[cst.CSTNode, range] = {}
        """Of each statement of a block, with the comments above it."""
        self._ranks: dict[int, int] = {}
        self._passed, self._line = 0, 1
        self._add(module)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while parent := self.parents.get(id(node)):
            yield (node := parent)

    def in_source_order(self, nodes: Iterable[Any]) -> list[Any]:
        """Of nodes that start together, the inner ones must be given first."""
        return sorted(nodes, key=lambda node: self._ranks[id(node)])

    def _add(self, node: Any) -> None:
        cls, rank = type(node), self._passed
        for field in _fields_by_type.get(cls) or _fields(node):
            if not (value := getattr(node, field)):
                continue
            kind = type(value)
            if kind is cst.SimpleWhitespace:
                self._passed += 1
                if "\n" in value.value:
                    self._line += value.value.count("\n")
            elif kind is cst.Newline:
                self._line += 1
            elif kind in _NODE_TYPES:
                self.parents[id(value)] = node
                self._add(value)
            elif kind is tuple:
                for child in value:
                    self.parents[id(child)], first_line = node, self._line
                    self._add(child)
                    if field == "body" and cls in _BLOCKS:
                        self.lines[child] = range(first_line, self._line)
                    elif field == "lpar":  # A node starts after its own parentheses.
                        rank = self._passed
        if cls in _TEXT_TYPES:
            self._line += node.value.count("\n")
        self._passed += 1
        self._ranks[id(node)] = rank
        self.by_type[cls].append(node)


def children(node: cst.CSTNode) -> list[cst.CSTNode]:
    """`node.children`, many times faster."""
    found: list[cst.CSTNode] = []
    for field in _fields(node):
        value = getattr(node, field)
        if type(value) is tuple:
            found += value
        elif type(value) in _NODE_TYPES:
            found.append(value)
    return found


def _fields(node: cst.CSTNode) -> list[str]:
    """Those that may hold nodes, in source order, which is not the order of their declaration."""
    cls = type(node)
    if cls not in _fields_by_type:
        node.visit(recorder := _FieldRecorder(node))
        # A visitor is not told of an f-string's `format_spec` while that is None.
        unset = [f.name for f in dataclasses.fields(node) if getattr(node, f.name) is None]
        _fields_by_type[cls] = list(dict.fromkeys(recorder.fields + unset))
    return _fields_by_type[cls]


class _FieldRecorder(cst.CSTVisitor):
    def __init__(self, node: cst.CSTNode) -> None:
        super().__init__()
        self.fields: list[str] = []
        self._node = node

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node is self._node

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        self.fields.append(attribute)
