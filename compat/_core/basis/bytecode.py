"""Which names a function reads, and what it takes from each."""

import dataclasses
import dis
import functools
import re
from collections.abc import Hashable
from types import CodeType
from typing import NamedTuple


class Hop(NamedTuple):
    """`.key`, or `[key]` with a constant."""

    key: Hashable
    is_attribute: bool


class Chain(NamedTuple):
    """One use of a global or closure variable, such as `nets["teacher"].head`."""

    name: str
    hops: tuple[Hop, ...]


@dataclasses.dataclass
class Uses:
    """Covers the functions and comprehensions that are defined inside, too."""

    globals: dict[Chain, None] = dataclasses.field(default_factory=dict)
    cells: dict[Chain, None] = dataclasses.field(default_factory=dict)
    names: set[str] = dataclasses.field(default_factory=set)
    """The attributes that it reads, of any object."""
    others_names: set[str] = dataclasses.field(default_factory=set)
    """Those that it reads of another object than `self`."""
    reflects_on: set[Chain | None] = dataclasses.field(default_factory=set)
    """The globals whose attributes it reads by a computed name. None stands for any object."""
    imports: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    """Each module that it imports, with the number of leading dots."""
    nested: list[CodeType] = dataclasses.field(default_factory=list)
    shape_reads: set[int] = dataclasses.field(default_factory=set)
    """The offsets of the instructions whose result is asked only for its shape or type."""


SHAPE_NAMES = frozenset({"dtype", "ndim", "shape", "size"})
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
_FORMAT_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class _Instruction(NamedTuple):
    operation: str
    value: Hashable
    offset: int


_END = _Instruction("", None, -1)


def _instructions(code: CodeType) -> list[_Instruction]:
    """With one spelling for all Python versions, and padded for looking ahead."""
    found = []
    for item in dis.get_instructions(code):
        operation, value = item.opname, item.argval
        if operation == "BINARY_OP" and item.argrepr == "[]":
            operation = "BINARY_SUBSCR"
        if operation != "EXTENDED_ARG":
            found.append(_Instruction(operation, value, item.offset))
    return found + [_END] * 4


def _chain(instructions: list[_Instruction], at: int) -> Chain:
    name, hops = str(instructions[at].value), []
    while True:
        first, second = instructions[at + 1 : at + 3]
        is_item = first.operation in _CONSTANT and second.operation == "BINARY_SUBSCR"
        if first.operation in ("LOAD_ATTR", "LOAD_METHOD"):
            hops.append(Hop(first.value, is_attribute=True))
        elif is_item and isinstance(first.value, (str, int)):
            hops.append(Hop(first.value, is_attribute=False))
        else:
            return Chain(name, tuple(hops))
        at += 2 if is_item else 1


def _note_attribute(found: Uses, before: _Instruction, read: _Instruction) -> None:
    found.names.add(name := str(read.value))
    if name in _REFLECTION:
        found.reflects_on.add(None)
    if name in SHAPE_NAMES:
        found.shape_reads.update(range(before.offset, read.offset))
    if (before.value[-1:] if isinstance(before.value, tuple) else (before.value,)) != ("self",):
        found.others_names.add(name)


def _note_getattr(found: Uses, instructions: list[_Instruction], at: int) -> None:
    """Most calls have a constant name, or pick a function out of a library."""
    at += 2 if instructions[at + 1].operation == "PUSH_NULL" else 1
    subject, end = instructions[at], at + 1
    while instructions[end].operation == "LOAD_ATTR":
        end += 1
    name, *rest = instructions[end : end + 3]
    rest = rest[1:] if rest[0].operation in _CONSTANT else rest  # the default
    is_one_load = subject.operation.startswith("LOAD") and not isinstance(subject.value, tuple)
    if is_one_load and name.operation == "LOAD_CONST" and "CALL" in rest[0].operation:
        found.names.add(str(name.value))
        found.others_names.add(str(name.value))
    else:
        found.reflects_on.add(_chain(instructions, at) if subject.operation in _GLOBAL else None)


def uses(code: CodeType) -> Uses:
    # Equal code objects are one key, but `nested` must hold this code's own.
    return _uses(code, id(code))


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType, _: int) -> Uses:
    found, instructions = Uses(), _instructions(code)
    for at, (operation, value, _) in enumerate(instructions):
        if operation in _ATTRIBUTE:
            _note_attribute(found, instructions[at - 1], instructions[at])
        elif operation in _GLOBAL or (operation.startswith("LOAD") and operation.endswith("DEREF")):
            chains = found.globals if operation in _GLOBAL else found.cells
            chains[_chain(instructions, at)] = None
            if value == "getattr":
                _note_getattr(found, instructions, at)
            elif value in _REFLECTION:
                found.names.add(str(value))
                found.reflects_on.add(None)
        elif operation == "LOAD_CONST" and isinstance(value, str):
            found.names.update("".join(_FORMAT_FIELD.findall(value)).split(".")[1:])
        elif operation == "IMPORT_NAME":
            level = instructions[at - 2].value
            found.imports.add((str(value), level if isinstance(level, int) else 0))
        elif operation == "MATCH_CLASS":
            found.reflects_on.add(None)  # a pattern reads attributes that no instruction names
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            inner = uses(nested)
            for field in ("globals", "cells", "names", "others_names", "reflects_on", "imports"):
                getattr(found, field).update(getattr(inner, field))
            found.nested += [nested, *inner.nested]
    found.cells = {chain: None for chain in found.cells if chain.name in code.co_freevars}
    return found
