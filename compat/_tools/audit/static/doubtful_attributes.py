"""The attributes of a class that, for all its source shows, may be plain containers of state."""

import ast
import enum
from collections import defaultdict
from collections.abc import Callable, Iterator

from compat._tools.audit.static.class_outlines import FileOutline

_SCALARS = frozenset({"abs", "bool", "float", "int", "len", "round", "str"})
_NUMERIC = ("math.", "jax.numpy.", "jax.random.", "jax.nn.", "numpy.")
_RETURNING_SEVERAL = ("split", "meshgrid", "unstack")


class _Value(enum.IntEnum):
    STATIC = enum.auto()
    STATE = enum.auto()
    """One module, Variable or array."""
    UNKNOWN = enum.auto()


class Doubts:
    """`is_node_class` tells whether a name is the class of a module, Variable or the like."""

    def __init__(self, file: FileOutline, is_node_class: Callable[[ast.expr], bool]) -> None:
        self._file, self._is_node_class = file, is_node_class

    def attributes(self, cls: ast.ClassDef) -> list[str]:
        verdicts: dict[str, set[_Value]] = defaultdict(set)
        for name, verdict in self._assignments(cls):
            verdicts[name].add(verdict)
        # State must not take the place of a static value, such as None.
        harmless = ({_Value.STATIC}, {_Value.STATE})
        return [name for name, found in verdicts.items() if found not in harmless]

    def _assignments(self, cls: ast.ClassDef) -> Iterator[tuple[str, _Value]]:
        for member in cls.body:
            if isinstance(member, ast.AnnAssign) and cls.decorator_list:  # a dataclass's field
                yield ast.unparse(member.target), self._of_annotation(member.annotation)
            if not isinstance(member, ast.FunctionDef):
                continue
            parameters = [*member.args.posonlyargs, *member.args.args, *member.args.kwonlyargs]
            names = {p.arg: self._of_annotation(p.annotation) for p in parameters}
            names["rngs"] = _Value.STATE
            nodes = list(ast.walk(member))
            for node in nodes:
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.pop(node.id, None)
            values = {
                target: node.value
                for node in nodes
                if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)
                for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
            }
            for target, value in list(values.items()):
                match target, value:
                    case ast.Tuple(targets), ast.Tuple(items) if len(targets) == len(items):
                        values.update(zip(targets, items, strict=True))
            updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
            owner = parameters[0].arg if parameters else None
            for node in nodes:
                match node:
                    case ast.Attribute(ast.Name(name), attribute, ast.Store()) if name == owner:
                        if node not in updated:
                            yield attribute, self._of_value(values.get(node), names)
                    case ast.Call(ast.Name("setattr"), [ast.Name(name), key, value]):
                        if name == owner:
                            yield f"<{ast.unparse(key)}>", self._of_value(value, names)

    def _of_annotation(self, node: ast.expr | None) -> _Value:
        if node is not None and self._is_node_class(node):
            return _Value.STATE
        return _Value.STATIC if self._file.dotted(node) in _SCALARS else _Value.UNKNOWN

    def _of_value(self, node: ast.expr | None, names: dict[str, _Value]) -> _Value:
        match node:
            case ast.Constant() | ast.Lambda() | ast.JoinedStr() | ast.Compare() | ast.UnaryOp():
                return _Value.STATIC
            case ast.Name(name) if name in names:
                return names[name]
            case ast.BinOp(left, ast.Add() | ast.Mult(), right):
                parts = {self._of_value(left, names), self._of_value(right, names)}
                return _Value.STATIC if parts == {_Value.STATIC} else _Value.UNKNOWN
            case ast.BinOp(op=op) if not isinstance(op, ast.BitOr):  # no container has these
                return _Value.STATIC
            case ast.Tuple(items):
                is_static = all(self._of_value(item, names) == _Value.STATIC for item in items)
                return _Value.STATIC if is_static else _Value.UNKNOWN
            case ast.IfExp(_, first, second):  # Only one of them is assigned.
                parts = {self._of_value(first, names), self._of_value(second, names)}
                return max(parts)
            case ast.Call(function):
                name = self._file.dotted(function)
                is_array = name.startswith(_NUMERIC) and not name.endswith(_RETURNING_SEVERAL)
                if is_array or self._is_node_class(function):
                    return _Value.STATE
                return _Value.STATIC if name in _SCALARS else _Value.UNKNOWN
        is_function = self._file.dotted(node).startswith(("flax.", *_NUMERIC))
        return _Value.STATIC if is_function else _Value.UNKNOWN
