"""Where JAX runs its compiled programs, for a tool that must hear of each run.

Every operation on a JAX array is such a run, an eager one too. All names here are private.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import array as _array, core as _core, state as _state
from jax._src.interpreters import mlir as _mlir, pxla as _pxla

ConcreteArray: Any = _array.ArrayImpl
_OWN = "nnx_compat_own"
_CONTEXT_OF_JIT = "ShardingContext"

Run = Callable[..., list[Any]]
Patch = Callable[[object, str, object], None]


class Program(NamedTuple):
    jaxpr: Any
    """With its constants."""
    positions: list[int]
    """Of the arguments that it uses."""
    out_shardings: Sequence[object] | None
    """None on one device, where the results follow the arguments."""
    obstacle: str = ""
    """Why the jaxpr cannot be run again, if it cannot."""


class _Noted(list[object]):
    """In place of the objects to keep alive, which JAX hands from lowering to the runner."""

    is_own: bool
    jaxpr: Any

    def __reduce__(self) -> Any:
        return list, (list(self),)


def own_jit(function: Callable[..., Any], **options: Any) -> Any:
    """A `jax.jit` that `intercept` leaves alone."""

    def call(*args: object) -> object:
        return function(*args)

    call.__name__ = call.__qualname__ = _OWN
    return jax.jit(call, **options)


def intercept(patch: Patch, wrap: Callable[[Program, Run], Run]) -> None:
    """From now on, each program is run by what `wrap` makes of it and of JAX's way to run it."""
    lower, runner = _mlir.lower_jaxpr_to_module, _pxla.ExecuteReplicated

    def noting_lower(name: str, jaxpr: Any, *args: Any, **options: Any) -> object:
        lowered = lower(name, jaxpr, *args, **options)
        noted = _Noted(lowered.keepalive or ())
        is_jit = type(options["axis_context"]).__name__ == _CONTEXT_OF_JIT
        noted.is_own, noted.jaxpr = _OWN in name, jaxpr if is_jit else None
        return lowered._replace(keepalive=noted)

    class Maker(type):
        """JAX bypasses Python for what is an instance of its runner, and so for nothing wrapped."""

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, runner)

        def __call__(cls, *args: Any, **options: Any) -> object:
            made = runner(*args, **options)
            if getattr(made.keepalive, "is_own", False):
                return made
            return _Wrapped(
                made, wrap(_program(made, getattr(made.keepalive, "jaxpr", None)), made)
            )

    patch(_mlir, "lower_jaxpr_to_module", noting_lower)
    patch(_pxla, "ExecuteReplicated", Maker("ExecuteReplicated", (), {}))
    jax.clear_caches()


def _program(runner: Any, jaxpr: Any) -> Program:
    positions = sorted(runner.kept_var_idx)
    if runner.mut:
        return Program(None, positions, None, "a program uses refs")
    if jaxpr is None:
        return Program(None, positions, None, "a program is of an older `pmap`, or was loaded")
    shardings = runner.out_handler.out_shardings
    is_spread = any(len(sharding.device_set) > 1 for sharding in shardings)
    constants = len(positions) - len(jaxpr.in_avals)  # which newer releases pass first
    return Program(jaxpr, positions[constants:], shardings if is_spread else None)


class _Wrapped:
    def __init__(self, runner: object, run: Run) -> None:
        self._runner, self._run = runner, run

    def __call__(self, *args: object) -> list[Any]:
        __tracebackhide__ = True
        return self._run(*args)

    def __getattr__(self, name: str) -> object:
        return getattr(self._runner, name)


def acts_on_host(equation: Any) -> bool:
    """Whether it has an effect outside the program, as a print has, and a collective has not."""
    if any(
        isinstance(atom.aval, _state.AbstractRef) for atom in (*equation.invars, *equation.outvars)
    ):
        return False
    return any(not isinstance(effect, _core.NamedAxisEffect) for effect in equation.effects)
