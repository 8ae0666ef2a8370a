"""The jaxprs within a jaxpr, which lie among the parameters of its equations."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.extend.core

_core: Any = jax.extend.core
JAXPRS: Any = (_core.Jaxpr, _core.ClosedJaxpr)


def of_equation(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        parts = value if isinstance(value, tuple) else (value,)
        yield from (part for part in parts if isinstance(part, JAXPRS))


def with_outermost(outermost: Any) -> list[Any]:
    """Each once, and that one first."""
    found, seen = [outermost], {id(outermost)}
    for jaxpr in found:
        for equation in jaxpr.eqns:
            for inner in of_equation(equation):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


def replacing(of_jaxpr: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Gives a function for a parameter. A jaxpr that is called many times is replaced once."""
    copies: dict[int, object] = {}

    def of_param(value: Any) -> object:
        if isinstance(value, tuple):
            items = list(map(of_param, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", tuple)(items)
        if isinstance(value, JAXPRS) and id(value) not in copies:
            is_open = isinstance(value, _core.Jaxpr)
            copies[id(value)] = of_jaxpr(value) if is_open else value.map_jaxpr(of_jaxpr)
        return copies.get(id(value), value)

    return of_param
