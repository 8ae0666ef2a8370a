"""Running a function that is traced at each call, without compiling it at each call.

Nothing short of running it shows whether a function still does the same. But tracing is cheap
beside compiling, so the compiled program is looked up by the structure of the jaxpr.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from compat._core.call.callee import Cache
from compat._core.call.outcome import Outcome, Output
from compat._transforms._shared.control_flow import jaxprs
from compat_engine.adapters import jax_adapter

_Program = Callable[..., list[Any]]
_programs = Cache()


def _jitted(jaxpr: Jaxpr, name: str) -> _Program:
    """`jit` keeps apart what the jaxpr does not show: devices, shardings and JAX's settings."""

    def evaluate(constants: list[object], arrays: list[object]) -> list[object]:
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    evaluate.__name__ = evaluate.__qualname__ = name
    return jax.jit(evaluate)


def _program(closed: Any, name: str, with_rules: bool) -> _Program:
    try:
        key = name, jaxprs.structure(closed, with_rules)
    except jaxprs.Incomparable:
        return _jitted(closed.jaxpr, name)
    known: _Program | None = _programs.get(key)
    return known or _programs.put(key, _jitted(jaxprs.detached(closed, with_rules), name))


def compiled_by_structure(name: str, function: Callable[..., Output]) -> Callable[..., Output]:
    """Like `jax.jit`, but with one compiled program for all functions that trace alike."""
    by_trace: weakref.WeakKeyDictionary[Outcome, dict[bool, _Program]] = weakref.WeakKeyDictionary()

    def traced(*arrays: object) -> Output:
        outcome, values = function(*arrays)
        return dataclasses.replace(outcome), values  # so that it stands for this very trace

    traced.__name__ = traced.__qualname__ = name

    def call(*arrays: object) -> Output:
        if jax_adapter.is_staging() or jax_adapter.jit_is_disabled():
            return function(*arrays)
        closed, (outcome, _) = jax.make_jaxpr(traced, return_shape=True)(*arrays)
        known, with_rules = by_trace.setdefault(outcome, {}), jax_adapter.is_tracing()
        if with_rules not in known:
            known[with_rules] = _program(closed, name, with_rules)
        return outcome, known[with_rules](closed.consts, jax.tree.leaves(arrays))

    return call
