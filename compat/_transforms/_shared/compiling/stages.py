"""The ahead-of-time stages of a jitted function: traced, lowered, compiled."""

from collections.abc import Callable
from typing import Any

from compat._core.call.callee import Callee
from compat._core.call.outcome import Outcome
from compat._core.call.public import user_facing
from compat._core.call.transformed import Call
from compat._core.captures.traces import Traces
from compat._transforms._shared.compiling.partitioned import Variant
from compat_engine.adapters import jax_adapter
from compat_engine.adapters.jax_adapter import to_abstract
from compat_engine.errors import ArgumentError, CaptureError, UnsupportedError
from compat_engine.objects.differences import first_difference
from compat_engine.objects.layout import Flat
from compat_engine.objects.rebuild import rebuild, roots_of


class Execution:
    """What it takes to call a compiled program with objects."""

    def __init__(
        self,
        enter: Callable[[tuple[Any, ...], dict[str, Any]], Call],
        callee: Callee,
        traces: Traces,
        call: Call,
        run: Callable[[Call, Traces, Variant, Any], object],
        variant: Variant,
    ) -> None:
        self._enter, self._callee, self._run, self._variant = enter, callee, run, variant
        self._traces, self.pattern, self.layout = traces, call.pattern, call.flat.layout
        self.args: tuple[object, ...] = ()
        self.kwargs: dict[str, object] = {}
        roots = roots_of(call.flat)
        self._static = {root: roots[root] for root in sorted(call.pattern.static)}

    def __call__(
        self, compiled: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Any:
        call = self._enter(*self._with_statics(self.args + args, self.kwargs | kwargs))
        staleness = self._traces.staleness(self._callee.function)
        if staleness and staleness.captured:
            raise CaptureError(
                f"`{staleness.captured}`, which `{self._callee.name}` captures, has changed since "
                "it was lowered. Lower it again, or pass the module as an argument."
            )
        layout = call.flat.layout
        if call.pattern.keywords != self.pattern.keywords or (
            layout is not self.layout and layout.skeleton != self.layout.skeleton
        ):
            raise ArgumentError(
                f"`{self._callee.name}` was compiled for other arguments: "
                f"{first_difference(self.layout, layout)}. Lower it again for these."
            )
        self._traces.reuse(call.flat)
        return self._run(call, self._traces, self._variant, compiled)

    def _with_statics(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """JAX's compiled functions are called without their static arguments. Either way works."""
        pattern, positional, named = self.pattern, list(args), {}
        is_short = len(args) + len(kwargs) < pattern.count + len(pattern.keywords)
        for root, value in self._static.items() if is_short else ():
            if root < pattern.count:
                positional.insert(root, value)
            else:
                named[pattern.keywords[root - pattern.count]] = value
        named |= kwargs
        in_order = {name: named[name] for name in pattern.keywords if name in named}
        return tuple(positional), in_order | named

    def as_arguments(self, flat_values: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Give something that JAX has for each array the structure of the arguments."""
        roots = dict(enumerate(roots_of(rebuild(self.layout, flat_values[0]))))
        pattern = self.pattern
        args = tuple(roots[at] for at in range(pattern.count) if at not in pattern.static)
        named = enumerate(pattern.keywords, pattern.count)
        return args, {name: roots[at] for at, name in named if at not in pattern.static}


class Result:
    """What the function returns, in the abstract."""

    def __init__(self, flat: Flat, outcome: Outcome, traced: Any) -> None:
        self.outcome, self._traced = outcome, traced
        returned = set(outcome.changes.after.below(outcome.changes.result))
        leaves = zip(flat.layout.leaves, flat.leaves, strict=True)
        self._inputs = [to_abstract(leaf) if i in returned else None for i, leaf in leaves]

    def outputs(self) -> list[object]:
        """It then lets go of the traced stage, which on older JAX holds the arguments."""
        if traced := self._traced:
            self._outputs, self._traced = list(map(to_abstract, traced.out_info[1])), None
        return self._outputs

    def shapes(self) -> Any:
        # Older releases of JAX do not tell the `out_shardings` here.
        shapes = map(jax_adapter.abstract_on, self.outputs(), self.outcome.output_prefixes())
        return self.outcome.rebuild_result(self._inputs, list(shapes))


class _Stage:
    """Whatever is not defined here is the JAX stage's, and speaks of the flat arrays."""

    def __init__(self, stage: Any, execution: Execution, result: Result) -> None:
        self._stage, self._execution, self._result = stage, execution, result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stage, name)

    def given(self, args: tuple[object, ...], kwargs: dict[str, object]) -> "_Stage":
        """The stage of a method or a partial is called without their arguments, as they are."""
        self._execution.args, self._execution.kwargs = args, kwargs
        return self

    @property
    def args_info(self) -> Any:
        return self._execution.as_arguments(self._stage.args_info)

    @property
    def out_info(self) -> Any:
        """The function's result, with a `jax.ShapeDtypeStruct` for each array."""
        return self._result.shapes()


class Compiled(_Stage):
    @user_facing
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._execution(self._stage, args, kwargs)

    @property
    def input_shardings(self) -> Any:
        return self._execution.as_arguments(self._stage.input_shardings)

    @property
    def output_shardings(self) -> Any:
        return self._result.outcome.rebuild_result(
            self._stage.input_shardings[0], self._stage.output_shardings[1]
        )

    @property
    def input_layouts(self) -> Any:
        return self._execution.as_arguments(jax_adapter.input_layouts(self._stage))

    @property
    def compiled(self) -> Any:
        """JAX's stage, which takes the flat arrays."""
        return self._stage


class Lowered(_Stage):
    @property
    def lowered(self) -> Any:
        """JAX's stage, which takes the flat arrays."""
        return self._stage

    def compile(self, *args: object, **kwargs: object) -> Compiled:
        return Compiled(self._stage.compile(*args, **kwargs), self._execution, self._result)


class Traced(_Stage):
    @property
    def traced(self) -> Any:
        """JAX's stage, which takes the flat arrays."""
        return self._stage

    def lower(self, **options: object) -> Lowered:
        if jax_adapter.is_for_export(options):
            raise UnsupportedError(
                "`jax.export` takes only a `jax.jit` of plain arrays. Get one with `function, "
                "state = compat.to_jax(f, model)`, and export `function(state, ...)`."
            )
        self._result.outputs()
        return Lowered(self._stage.lower(**options), self._execution, self._result)
