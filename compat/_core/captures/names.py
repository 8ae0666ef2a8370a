"""The names that a function's code reads."""

import dataclasses
import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

SHAPE_NAMES = frozenset({"dtype", "ndim", "shape", "size"})
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Step(NamedTuple):
    key: str | int
    is_attribute: bool


class Chain(NamedTuple):
    """A variable and what is taken from it, such as `nets["teacher"].head`."""

    name: str
    steps: tuple[Step, ...] = ()


@dataclasses.dataclass
class Names:
    """Covers the functions and comprehensions that are defined inside, too."""

    globals: set[Chain] = dataclasses.field(default_factory=set)
    cells: set[Chain] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)
    of_others: set[str] = dataclasses.field(default_factory=set)
    """The attributes that it reads of another object than `self`."""
    handled: set[object] = dataclasses.field(default_factory=set)
    """The variables and attributes that it does more with than to ask for their `len`."""
    imports: set[str] = dataclasses.field(default_factory=set)
    nested: set[int] = dataclasses.field(default_factory=set)
    """The `id`s of the code inside."""

    def update(self, other: "Names") -> None:
        for field, found in vars(other).items():
            getattr(self, field).update(found)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Padded for looking ahead."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    return ops + [ops[0]._replace(opname="")] * 2


def _chain(ops: list[dis.Instruction], at: int) -> Chain:
    name, path = ops[at].argval, list[Step]()
    while True:
        first, second = ops[at + 1 : at + 3]
        is_item = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        is_item &= first.opname in _CONSTANT and isinstance(first.argval, (str, int))
        if not (is_item or first.opname in ("LOAD_ATTR", "LOAD_METHOD")):
            return Chain(name, tuple(path))
        path.append(Step(first.argval, is_attribute=not is_item))
        at += 1 + is_item


def _counted_position(ops: list[dis.Instruction], at: int) -> int:
    """That of the last name in an argument such as `self.data`, if it is all of the call's."""
    while ops[at + 1].opname == "LOAD_ATTR":
        at += 1
    return at if ops[at + 1].opname in ("CALL", "PRECALL", "CALL_FUNCTION") else -1


def names_in(code: CodeType) -> Names:
    # Equal code objects are one key, but `nested` must hold this code's own.
    return _names_in(code, id(code))


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType, _: int) -> Names:
    found, ops, counted = Names(), _instructions(code), -1
    for at, op in enumerate(ops):
        operation, value = op.opname, op.argval
        if operation in _GLOBAL and value == "len":
            counted = _counted_position(ops, at + 1 + (ops[at + 1].opname == "PUSH_NULL"))
        if at != counted and isinstance(value, str):
            found.handled.add(value)
        if operation in _ATTRIBUTE:
            before = ops[at - 1 - (ops[at - 1].opname in ("COPY", "DUP_TOP"))].argval  # `+=`
            is_own = (before[-1:] if isinstance(before, tuple) else (before,)) == ("self",)
            (found.attributes if is_own else found.of_others).add(value)
        elif operation in _GLOBAL or (operation.startswith("LOAD") and operation.endswith("DEREF")):
            (found.globals if operation in _GLOBAL else found.cells).add(_chain(ops, at))
        elif operation == "IMPORT_NAME":
            found.imports.add("." * ops[at - 2].argval + value)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found.update(names_in(constant))
            found.nested.add(id(constant))
        elif isinstance(constant, str) and "getattr" in code.co_names:
            found.attributes.update(filter(str.isidentifier, constant.split(".")))
    found.attributes |= found.of_others
    found.cells = {chain for chain in found.cells if chain.name in code.co_freevars}
    return found


@functools.lru_cache(maxsize=4096)
def shape_reads(code: CodeType) -> set[int]:
    """The offsets of the instructions whose result is asked only for its shape or type."""
    pairs = itertools.pairwise(_instructions(code))
    reads = ((a, b) for a, b in pairs if b.opname in _ATTRIBUTE and b.argval in SHAPE_NAMES)
    return {offset for before, read in reads for offset in range(before.offset, read.offset)}
