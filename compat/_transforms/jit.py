"""`jit`: compile a function of modules."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from typing_extensions import TypedDict, Unpack

from compat._core.call import boundary, guards
from compat._core.call.lifting import Bound
from compat._core.call.parameters import Names, Numbers
from compat._core.call.public import user_facing
from compat._core.call.transformed import Cached, Call
from compat._core.captures.traces import Traces
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.compiling import stages
from compat._transforms._shared.compiling.partitioned import Direct, Partition, Partitioned, Variant
from compat._transforms._shared.decorators import Compiles, transform
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.backend import Placement
from compat_engine.changes.changes import Changes
from compat_engine.errors import ArgumentError, PrefixError, StructureError
from compat_engine.objects import kinds
from compat_engine.objects.layout import PLAIN
from compat_engine.objects.rebuild import roots_of
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import ANY, Spec


class JitOptions(TypedDict, total=False):
    keep_unused: bool
    device: jax.Device | None
    backend: str | None
    inline: bool
    compiler_options: dict[str, object] | None
    abstracted_axes: object


class _Executable(NamedTuple):
    compiled: Direct
    placement: Placement | None = None

    def call(self, call: Call, traces: Traces, variant: Variant, function: Function) -> object:
        return variant.call(call.flat, traces.captured_arrays, self.placement, function)

    def trace(self, call: Call) -> tuple[Variant, Any]:
        return self.compiled.run(lambda v: (v, v.function.trace(*call.flat.leaves)))


def _for_jax(shardings: Iterable[Spec]) -> tuple[Spec, ...]:
    return tuple(None if sharding is ANY else sharding for sharding in shardings)


def _refuse_lost_edits(changes: Changes) -> None:
    """`nnx.cached_partial` passes copies of the modules. Only their Variables are the caller's."""
    layout = changes.before
    for index in changes.destinations.targets.all:
        entry = layout.entries[index]
        if entry.kind is kinds.MODULE or not (entry.kind.is_node or entry.context & PLAIN):
            raise StructureError(
                f"The function changes `{layout.name(index)}`, but `nnx.cached_partial` passed a "
                "copy of it, so the change would be lost. Use `compat.cached_partial`."
            )


class Jit(Cached[_Executable]):
    _walks_first = 0

    def __init__(
        self,
        function: Function,
        flags: Flags,
        in_shardings: object,
        out_shardings: object,
        static: tuple[Numbers, Names],
        donate: tuple[Numbers, Names],
        max_traces: int | None,
        options: JitOptions,
    ) -> None:
        if max_traces is not None and (type(max_traces) is not int or max_traces < 1):
            raise ArgumentError(
                f"`max_traces` takes an int from 1 up, or None, not {max_traces!r}."
            )
        super().__init__(function, flags, max_traces)
        self._options = jax_adapter.supported(jax.jit, options)
        self._static = self._parameters.select("static_argnums", *static)
        self._donate = self._parameters.select("donate_argnums", *donate)
        for static_ones, donated in zip(self._static, self._donate, strict=True):
            if both := set(static_ones) & set(donated):
                raise PrefixError(
                    f"Static and donated arguments cannot intersect, but share {both}."
                )
        self._in_shardings = self._argument_prefix("in_shardings", in_shardings)
        self._out_shardings = self._prefix("out_shardings", out_shardings)
        for position in sorted(set(self._static.positions)):  # `in_shardings` skips these
            if 0 <= position < self._positions_needed:
                self._positions_needed += 1

    def _bound_to(self, instance: object) -> Function:
        return Bound(self, instance)

    def _assign(self, call: Call) -> Assignment | None:
        if self._in_shardings.spec is None and self._out_shardings.spec is None:
            return None
        specs = self._specs(call, self._in_shardings, keywords=ANY, hidden=ANY, lists_static=False)
        return call.assign([ANY if s is None else s for s in specs], "in_shardings")

    def _build(self, call: Call, prefixes: Assignment | None) -> _Executable:
        result_spec = self._out_shardings.spec
        call.pattern.require_hashable_statics(roots_of(call.flat))
        guards.require_array_arguments(call.flat)
        result_prefix = ANY if result_spec is None else result_spec, "out_shardings"
        body = self._body(call, prefixes=prefixes, result_prefix=result_prefix)
        donated = call.pattern.roots(self._donate)
        if prefixes is None and not donated:
            return _Executable(Direct(jax.jit(body.named(), **self._options)))
        options = dict(self._options)
        inputs = _for_jax(prefixes.of_leaves() if prefixes else ())
        if any(sharding is not None for sharding in inputs):
            options["in_shardings"] = inputs

        def wrap(function: Function, partition: Partition) -> Function:
            outputs = list(_for_jax(partition.outputs or ()))
            is_set = any(sharding is not None for sharding in outputs)
            extra: dict[str, Any] = {"out_shardings": (None, outputs)} if is_set else {}
            return jax.jit(function, donate_argnums=partition.donated, **options, **extra)

        placement = call.mode.backend.placement(prefixes) if prefixes else None
        return _Executable(Partitioned(body, wrap, donated), placement)

    def _run(self, call: Call) -> object:
        is_given_copies = flax_adapter.take_partial_cache()
        program, traces = self._program(call)
        if is_given_copies:
            _, traced = program.trace(call)
            _refuse_lost_edits(jax_adapter.without_arrays(traced)[0].changes)
        if jax_adapter.jit_is_disabled():  # with no trace cache, a retry would run it twice
            return call.finish(*self._body(call)(*call.flat.leaves))
        compiled, placement = program
        return compiled.run(Variant.call, call.flat, traces.captured_arrays, placement)

    @user_facing
    def trace(self, /, *args: object, **kwargs: object) -> stages.Traced:
        """Trace the function without running it. Nothing is written.

        Args:
            *args: The arguments of a call. They may be abstract, as from `compat.eval_shape`.
            **kwargs: Its keyword arguments.

        Returns:
            The traced stage, with `jaxpr`, `out_info` and `lower()`.

        Example:
            >>> traced = compat.jit(jnp.outer).trace(jnp.ones(2), jnp.ones(3))
            >>> traced.out_info.shape
            (2, 3)
        """
        call = self._enter(args, kwargs, only_traces=True)
        program, traces = self._program(call)
        variant, traced = boundary.with_arguments(call.flat, program.trace, call)
        outcome, _ = jax_adapter.without_arrays(traced)
        call.report(outcome)
        execute = stages.Execution(self._enter, self._callee, traces, call, program.call, variant)
        return stages.Traced(traced, execute, stages.Result(call.flat, outcome, traced))

    @user_facing
    def lower(self, /, *args: object, **kwargs: object) -> stages.Lowered:
        """Trace and lower the function, to compile it ahead of time. Nothing is written.

        Args:
            *args: The arguments of a call. They may be abstract, as from `compat.eval_shape`.
            **kwargs: Its keyword arguments.

        Returns:
            The lowered stage. Its `compile()` gives a function that takes real objects of the same
            structure and shapes, and writes to them as the jitted function does.

        Example:
            >>> draw, rngs = compat.jit(lambda rngs: rngs.noise()), nnx.Rngs(noise=0)
            >>> compiled = draw.lower(rngs).compile()
            >>> key = compiled(rngs)
            >>> int(rngs.noise.count[...])
            1
        """
        return self.trace(*args, **kwargs).lower()

    @user_facing
    def eval_shape(self, /, *args: object, **kwargs: object) -> Any:
        """Find the shapes of the result without running the function. Nothing is written.

        Args:
            *args: The arguments of a call. They may be abstract, as from `compat.eval_shape`.
            **kwargs: Its keyword arguments.

        Returns:
            The result, with a shape and a type in place of each array.

        Example:
            >>> compat.jit(jnp.outer).eval_shape(jnp.ones(2), jnp.ones(3)).shape
            (2, 3)
        """
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Forget this function's traces and compiled programs.

        Example:
            >>> announce = compat.jit(lambda: print("tracing"))
            >>> announce()
            tracing
            >>> announce()
            >>> announce.clear_cache()
            >>> announce()
            tracing
        """
        self._callee.clear()
        self._patterns.clear()


@transform(Compiles)
def jit(
    fun: Function,
    /,
    *,
    in_shardings: object = None,
    out_shardings: object = None,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    max_traces: int | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[JitOptions],
) -> Function:
    """Compile a function of modules and arrays. Its writes reach the caller's objects.

    Use it as `jit(f, ...)` or as a decorator.

    Args:
        fun: A function, a callable module, a bound method or a partial.
        in_shardings: Where the arguments lie: one sharding for all, or a tuple with an entry for
            each positional argument that is not static. An entry may be a `compat.prefix`. None
            leaves the choice to JAX.
        out_shardings: The same for the result.
        static_argnums: The positions of arguments that are not traced. They must be hashable, and
            each value gets its own program.
        static_argnames: The same, by name.
        donate_argnums: The positions of arguments whose memory the program may reuse. You lose
            their plain arrays, and the old value of the state that `fun` writes. State that it only
            reads stays usable.
        donate_argnames: The same, by name.
        max_traces: If given, a call that would need more traces than this raises
            `TraceLimitError` with the reason. It keeps a test from passing while it recompiles.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.jit`, such as `keep_unused`, `inline` and `compiler_options`.

    Returns:
        A function that is called like `fun`. It also has the methods `trace`, `lower`, `eval_shape`
        and `clear_cache`.

    Modes:
        Only legacy mode lets `fun` change a module's structure or return an input Variable. Tree
        mode refuses shared objects. Only legacy mode takes a `StateSharding`, and moves the arrays
        that `fun` only reads to their `in_shardings`. See docs/modes.md, also for modules
        that the function captures.

    Example:
        >>> @compat.jit
        ... def forward(norm, x):
        ...     return norm(x)
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> forward(norm, jnp.full((4, 1), 6.0)).shape
        (4, 1)
        >>> norm.mean[...].tolist()  # the running mean moved half way to 6
        [3.0]
    """
    static, donate = (static_argnums, static_argnames), (donate_argnums, donate_argnames)
    flags = Flags(graph, graph_updates)
    return Jit(
        fun, flags, in_shardings, out_shardings, static, donate, max_traces, options
    ).for_user()
