"""Where JAX runs its compiled programs, for a tool that must hear of each run.

Every operation on a JAX array is such a run, an eager one too. All names here are private.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import array as _array, core as _core, state as _state
from jax._src.interpreters import mlir as _mlir, pxla as _pxla
from jax._src.sharding_impls import SingleDeviceSharding as _OneDevice

ConcreteArray: Any = _array.ArrayImpl
_OWN = "nnx_compat_own"

Run = Callable[..., list[Any]]
Patch = Callable[[object, str, object], None]


class Program(NamedTuple):
    jaxpr: Any
    """With its constants."""
    positions: list[int]
    """Of the arguments that it uses."""
    compile: Callable[[Callable[..., Any]], Any] = jax.jit
    """Lays a function out as this program is. It takes an array, and twice the jaxpr's inputs."""
    is_spread: bool = False
    """Over several devices."""
    obstacle: str = ""
    """Why the jaxpr cannot be run again, if it cannot."""


class _Noted(list[object]):
    """In place of the objects to keep alive, which JAX hands from lowering to the runner."""

    is_own: bool
    jaxpr: Any
    pmap_axis: Any

    def __reduce__(self) -> Any:
        return list, (list(self),)


def host_view(array: Any) -> Any:
    """The array's own memory as a NumPy array, or None if that would take a copy."""
    if type(array) is not ConcreteArray:
        return array if type(array) is np.ndarray else None
    if type(array._sharding) is not _OneDevice or array.is_deleted() or array.platform() != "cpu":
        return None
    # JAX keeps its view of a type that NumPy lacks, and then cannot donate the array.
    return None if array.aval.dtype.kind == "V" else np.asarray(array)


def own_jit(function: Callable[..., Any], /, **options: Any) -> Any:
    """A `jax.jit` that `intercept` leaves alone."""
    return jax.jit(_as_own(function), **options)


def _as_own(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: object) -> object:
        return function(*args)

    call.__name__ = call.__qualname__ = _OWN
    return call


def on_lowering(patch: Patch, hear: Callable[[Any], None]) -> None:
    """Of the jaxpr of each program that is run from now on, except our own."""
    lower = _mlir.lower_jaxpr_to_module

    def noting_lower(name: str, jaxpr: Any, *args: Any, **options: Any) -> object:
        lowered = lower(name, jaxpr, *args, **options)
        noted = _Noted(lowered.keepalive or ())
        # A copy, since the jaxpr is the weak key of the cache that will hold this.
        noted.is_own, noted.jaxpr = _OWN in name, jaxpr.map_jaxpr(lambda inner: inner.replace())
        axes = getattr(options["axis_context"], "axis_env", None)
        noted.pmap_axis = axes.names[0] if axes and axes.names else None
        if not noted.is_own:
            hear(jaxpr)
        return lowered._replace(keepalive=noted)

    patch(_mlir, "lower_jaxpr_to_module", noting_lower)
    jax.clear_caches()


def intercept(patch: Patch, wrap: Callable[[Program, Run], Run]) -> None:
    """Each program is run by what `wrap` makes of it and of JAX's way to run it.

    Call it right after `on_lowering`, which keeps the jaxprs and has dropped the older programs.
    """
    runner = _pxla.ExecuteReplicated

    class Maker(type):
        """JAX bypasses Python for what is an instance of its runner, and so for nothing wrapped."""

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, runner)

        def __call__(cls, *args: Any, **options: Any) -> object:
            made = runner(*args, **options)
            if getattr(made.keepalive, "is_own", False):
                return made
            return _Wrapped(made, wrap(_program(made), made))

    patch(_pxla, "ExecuteReplicated", Maker("ExecuteReplicated", (), {}))


def _program(runner: Any) -> Program:
    positions, noted = sorted(runner.kept_var_idx), runner.keepalive
    if type(noted) is not _Noted:
        return Program(None, positions, obstacle="a program was loaded without its jaxpr")
    if runner.mut:
        return Program(None, positions, obstacle="a program uses refs")
    jaxpr, shardings = noted.jaxpr, list(runner.out_handler.out_shardings)
    if noted.pmap_axis is not None:
        return Program(jaxpr, positions, functools.partial(_as_old_pmap, runner), is_spread=True)
    constants = len(positions) - len(jaxpr.in_avals)  # which newer releases pass first
    is_spread = any(len(sharding.device_set) > 1 for sharding in shardings)
    options = {"out_shardings": shardings} if is_spread else {}  # One device must stay uncommitted.
    return Program(jaxpr, positions[constants:], functools.partial(own_jit, **options), is_spread)


def _as_old_pmap(runner: Any, function: Callable[..., Any]) -> Any:
    """Newer releases build `pmap` on `jit`."""

    def axis_of(sharding: Any) -> int | None:
        parts = enumerate(sharding.sharding_spec.sharding)
        return next((axis for axis, part in parts if type(part).__name__ != "NoSharding"), None)

    closed, results = runner.keepalive.jaxpr, runner.out_handler
    in_axes = [None] * len(closed.consts) + list(map(axis_of, runner.in_handler.in_shardings))
    out_axes = list(map(axis_of, results.out_shardings))
    shapes = [var.aval.shape for var in (*closed.jaxpr.constvars, *closed.jaxpr.invars)]

    def on_one_device(first: object, *lists: list[Any]) -> list[Any]:
        """The jaxpr keeps a mapped axis, with the size 1, and `pmap` takes it away."""
        outputs = function(first, *(list(map(jnp.reshape, each, shapes)) for each in lists))
        return [
            y if axis is None or y.ndim < aval.ndim else y.squeeze(axis)
            for y, axis, aval in zip(outputs, out_axes, results.out_avals, strict=True)
        ]

    name, axes = runner.keepalive.pmap_axis, (None, in_axes, in_axes)
    return jax.pmap(_as_own(on_one_device), name, in_axes=axes, out_axes=out_axes)


class _Wrapped:
    def __init__(self, runner: object, run: Run) -> None:
        self._runner, self._run = runner, run

    def __call__(self, *args: object) -> list[Any]:
        __tracebackhide__ = True
        return self._run(*args)

    def __getattr__(self, name: str) -> object:
        return getattr(self._runner, name)


def acts_on_host(equation: Any) -> bool:
    """Whether it calls Python or has an effect outside the program, which a collective has not."""
    if "callback" in equation.params:
        return True
    if any(
        isinstance(atom.aval, _state.AbstractRef) for atom in (*equation.invars, *equation.outvars)
    ):
        return False
    return any(not isinstance(effect, _core.NamedAxisEffect) for effect in equation.effects)
