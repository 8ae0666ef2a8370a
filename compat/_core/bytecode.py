"""Which names a function reads, and which attributes it takes from each."""

import dis
import functools
from collections import defaultdict
from types import CodeType
from typing import NamedTuple

Chain = tuple[str, ...]
"""For `model.head.bias` the chain of `model` is `("head", "bias")`. Empty if it is used whole."""


class Uses(NamedTuple):
    globals: dict[str, set[Chain]]
    locals: dict[str, set[Chain]]
    """Parameters and closure variables, among others."""
    assigned: set[str]
    """The globals and closure variables that it rebinds."""


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    """Covers the functions and comprehensions that are defined inside, too."""
    found = Uses(defaultdict(set), defaultdict(set), set())
    cells = {*code.co_cellvars, *code.co_freevars}
    chains: set[Chain] | None = None
    chain: Chain = ()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += (name,)
            continue
        if chains is not None:
            chains.add(chain)
        chains, chain = None, ()
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            chains = found.globals[name]
        elif operation.startswith("LOAD_") and operation.endswith("DEREF"):
            chains = found.locals[name]
        elif operation in ("STORE_GLOBAL", "STORE_DEREF"):
            found.assigned.add(name)
        elif "LOAD_FAST" in operation:
            *earlier, last = name if isinstance(name, tuple) else (name,)  # fused instructions
            if earlier and operation.startswith("LOAD") and earlier[0] not in cells:
                found.locals[earlier[0]].add(())
            if last not in cells:  # loading the cell itself only builds a closure
                chains = found.locals[last]
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            inner = uses(nested)
            found.assigned.update(inner.assigned)
            for name, chains in inner.globals.items():
                found.globals[name] |= chains
            for name in inner.locals.keys() & set(nested.co_freevars):
                found.locals[name] |= inner.locals[name]
    return Uses(dict(found.globals), dict(found.locals), found.assigned)
