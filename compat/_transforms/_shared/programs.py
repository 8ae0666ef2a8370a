"""Running a function that is traced at each call, without compiling it at each call.

Nothing short of running it shows whether a function still does the same. But tracing is cheap
beside compiling, so the compiled program is looked up by the structure of the jaxpr.
"""

from collections.abc import Callable
from typing import Any

import jax

from compat._core import observer
from compat._core.boundary import Outcome, Output
from compat._core.callee import Cache
from compat._transforms._shared import jaxprs
from compat_engine.adapters import jax_adapter

_programs = Cache()


def _jitted(jaxpr: Any, name: str) -> Callable[..., list[Any]]:
    """`jit` keeps apart what the jaxpr does not show: devices, shardings and JAX's settings."""

    def evaluate(constants: list[Any], arrays: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    evaluate.__name__ = evaluate.__qualname__ = name
    return jax.jit(evaluate)


def _program(closed: Any, name: str) -> Callable[..., list[Any]]:
    with_rules = jax_adapter.is_tracing()
    try:
        key = name, jaxprs.structure(closed, with_rules)
    except jaxprs.Incomparable:
        return _jitted(closed.jaxpr, name)
    known: Callable[..., list[Any]] | None = _programs.get(key)
    return known or _programs.put(key, _jitted(jaxprs.detached(closed, with_rules), name))


def run(name: str, function: Callable[..., Output], *arrays: Any) -> Output:
    if jax_adapter.is_staging() or jax_adapter.jit_is_disabled():
        return function(*arrays)
    outcomes: list[Outcome] = []

    def flat(*tracers: Any) -> list[Any]:
        outcome, values = function(*tracers)
        outcomes.append(outcome)
        return values

    closed = jax.make_jaxpr(flat)(*arrays)
    if observer.active:
        observer.active.traced(closed)
    return outcomes[-1], _program(closed, name)(closed.consts, jax.tree.leaves(arrays))
