"""`jit`, and the partial applications of it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar, cast, overload

import jax

from compat._core import guards, placement
from compat._core.lifting import Bound
from compat._core.modes import Flags
from compat._core.parameters import Names, Numbers
from compat._core.tracebacks import user_facing
from compat._core.transformed import Cached, Call, with_decorator_form
from compat._transforms import stages
from compat._transforms.partitioned import Direct, Partition, Partitioned, Variant
from tree_mode import jax_adapter
from tree_mode.assignment import Assignment
from tree_mode.errors import PrefixError
from tree_mode.prefixes import ANY
from tree_mode.rebuild import roots_of
from tree_mode.walk import walk

P = ParamSpec("P")
Rest = ParamSpec("Rest")
Options = ParamSpec("Options")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Program(NamedTuple):
    compiled: Direct
    placed: Mapping[int, Any]

    def call(self, call: Call, variant: Variant, function: Any) -> Any:
        outcome, values = function(*variant.arguments(call.flat, call.captured))
        return call.finish(outcome, values, self.placed)


def _for_jax(shardings: Any) -> tuple[Any, ...]:
    return tuple(None if sharding is ANY else sharding for sharding in shardings)


class Jit(Cached):
    _walks_first = 0

    def __init__(
        self,
        function: Any,
        shardings: tuple[Any, Any],
        static: tuple[Numbers, Names],
        donate: tuple[Numbers, Names],
        options: Mapping[str, Any],
        flags: tuple[bool | None, bool | None],
    ) -> None:
        super().__init__(function, *flags)
        self._options = jax_adapter.supported(jax.jit, options)
        self._static = self._parameters.select("static_argnums", *static)
        self._donate = self._parameters.select("donate_argnums", *donate)
        for static_ones, donated in zip(self._static, self._donate, strict=True):
            if both := set(static_ones) & set(donated):
                raise PrefixError(
                    f"Static and donated arguments cannot intersect, but share {both}."
                )
        self._in_shardings = self._argument_prefix("in_shardings", shardings[0])
        self._out_shardings = self._prefix("out_shardings", shardings[1])
        for position in sorted(set(self._static.positions)):  # `in_shardings` skips these
            self._positions_needed += 0 <= position < self._positions_needed

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Bound(self, instance)

    def _assign(self, call: Call) -> Assignment | None:
        if self._in_shardings.spec is None and self._out_shardings.spec is None:
            return None
        specs = self._specs(call, self._in_shardings, keywords=ANY, hidden=ANY, lists_static=False)
        return Assignment.of(call.flat, [ANY if s is None else s for s in specs], "in_shardings")

    def _build(self, call: Call, prefixes: Assignment | None) -> Program:
        layout, result_spec = call.flat.layout, self._out_shardings.spec
        call.form.require_hashable_statics(roots_of(call.flat))
        guards.require_arrays(layout, layout.leaves, call.flat.leaves)
        result_prefix = ANY if result_spec is None else result_spec, "out_shardings"
        body = self._body(call, prefixes=prefixes, result_prefix=result_prefix)
        donated = call.form.roots(self._donate)
        if prefixes is None and not donated:
            return Program(Direct(jax.jit(body.named(), **self._options)), {})
        options = dict(self._options)
        inputs = _for_jax(prefixes.of_leaves() if prefixes else ())
        if any(sharding is not None for sharding in inputs):
            options["in_shardings"] = inputs

        def wrap(function: Callable[..., Any], partition: Partition) -> Any:
            outputs = list(_for_jax(partition.outputs or ()))
            is_set = any(sharding is not None for sharding in outputs)
            extra: dict[str, Any] = {"out_shardings": (None, outputs)} if is_set else {}
            return jax.jit(function, donate_argnums=partition.donated, **options, **extra)

        places = call.mode.backend.graph_updates
        placed = placement.state_shardings(prefixes) if prefixes and places else {}
        return Program(Partitioned(body, wrap, donated), placed)

    def _run(self, call: Call) -> Any:
        program: Program = self._program(call)
        if jax_adapter.jit_is_disabled():  # with no trace cache, a retry would run it twice
            return call.finish(*self._body(call)(*call.flat.leaves))
        return program.compiled.run(lambda variant: program.call(call, variant, variant.function))

    @user_facing
    def trace(self, /, *args: Any, **kwargs: Any) -> stages.Traced:
        """Trace for these arguments, which may be abstract. Nothing is written."""
        call = self._enter(args, kwargs)
        program: Program = self._program(call)
        variant, traced = program.compiled.run(lambda v: (v, v.function.trace(*call.flat.leaves)))
        call.report(traced.out_info[0])
        execute = stages.Execution(self._enter, self._callee, call, program.call, variant)
        return stages.Traced(traced, execute, traced.out_info)

    @user_facing
    def lower(self, /, *args: Any, **kwargs: Any) -> stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    @user_facing
    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        self._callee.programs.clear()
        self._forms.clear()


class Jitted(Protocol[P, R_co]):
    """What `jit` returns, for type checkers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __get__(self, instance: None, owner: Any = None) -> "Jitted[P, R_co]": ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], R_co]", instance: object, owner: Any = None
    ) -> "Jitted[Rest, R_co]": ...
    def trace(self, *args: Any, **kwargs: Any) -> stages.Traced: ...
    def lower(self, *args: Any, **kwargs: Any) -> stages.Lowered: ...
    def eval_shape(self, *args: Any, **kwargs: Any) -> Any: ...
    def clear_cache(self) -> None: ...


class _Decorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> Jitted[P, R]: ...


class _JitTransform(Protocol[Options]):
    @overload
    def __call__(
        self, fun: Callable[P, R], /, *args: Options.args, **kwargs: Options.kwargs
    ) -> Jitted[P, R]: ...
    @overload
    def __call__(self, *args: Options.args, **kwargs: Options.kwargs) -> _Decorator: ...


def _jit_transform(make: Callable[Concatenate[Any, Options], Any]) -> _JitTransform[Options]:
    return cast("_JitTransform[Options]", with_decorator_form(make))


@_jit_transform
def jit(
    fun: Callable[..., Any],
    /,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """Compile a function of modules and arrays. Its writes reach the caller's objects.

    `options` are those of `jax.jit`, such as `keep_unused`, `inline` and `compiler_options`.
    """
    static, donate = (static_argnums, static_argnames), (donate_argnums, donate_argnames)
    return Jit(fun, (in_shardings, out_shardings), static, donate, options, (graph, graph_updates))


def _check_bound_arguments(args: tuple[Any, ...], flags: Flags) -> None:
    """With `graph=False`, an alias is refused at once."""
    if flags.graph is False:
        layout = walk(args, [f"args[{at}]" for at in range(len(args))]).layout
        flags.mode().backend.check_inputs(layout)


@user_facing
def jit_partial(fun: Callable[..., R], *partial_args: Any, **options: Any) -> Jitted[..., R]:
    """`jit(fun, **options)` with its first arguments given. They are checked on every call.

    Argument numbers and `in_shardings` count the given arguments too.
    """
    _check_bound_arguments(partial_args, Flags(options.get("graph")))
    return cast("Jitted[..., R]", _bind(jit(fun, **options), partial_args))


@user_facing
def cached_partial(
    f: Callable[..., R],
    *cached_args: Any,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Callable[..., R]:
    """`f` with its first arguments given. They are checked on every call, so never stale."""
    _check_bound_arguments(cached_args, Flags(graph, graph_updates))
    return _bind(f, cached_args)


def _bind(function: Any, args: tuple[Any, ...]) -> functools.partial[Any]:
    if type(function) is Bound:
        return Bound(function.func, *function.args, *args, **function.keywords)
    return Bound(function, *args)
