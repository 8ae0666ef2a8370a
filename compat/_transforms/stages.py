"""The ahead-of-time stages of a jitted function: traced, lowered, compiled."""

from collections.abc import Callable
from typing import Any

from compat._core.boundary import Output
from compat._core.callee import Callee
from compat._core.tracebacks import user_facing
from compat._core.transformed import Call
from compat._transforms.abstract import abstract_result
from compat._transforms.partitioned import Variant
from tree_mode.errors import ArgumentError, CaptureError
from tree_mode.jax_adapter import to_abstract
from tree_mode.layout import first_difference
from tree_mode.rebuild import rebuild, roots_of


class Execution:
    """What it takes to call a compiled program with objects."""

    def __init__(
        self,
        enter: Callable[[tuple[Any, ...], dict[str, Any]], Call],
        callee: Callee,
        call: Call,
        run: Callable[[Call, Variant, Any], Any],
        variant: Variant,
    ) -> None:
        self._enter, self._callee, self._run, self._variant = enter, callee, run, variant
        self._programs, self.form, self.layout = callee.programs, call.form, call.flat.layout
        self._overlap = set(call.overlap)
        self.inputs = list(map(to_abstract, call.flat.leaves))
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        roots = roots_of(call.flat)
        self._static = {root: roots[root] for root in sorted(call.form.static)}

    def __call__(self, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._enter(*self._with_statics(self.args + args, self.kwargs | kwargs))
        self._callee.drop_stale_programs(call.captured)
        if self._callee.programs is not self._programs or not set(call.overlap) <= self._overlap:
            raise CaptureError(
                f"A module that `{self._callee.name}` captures has changed since it was lowered, "
                "or is now passed too. Lower it again, or pass the module only as an argument."
            )
        layout = call.flat.layout
        if call.form.keywords != self.form.keywords or (
            layout is not self.layout and layout.skeleton != self.layout.skeleton
        ):
            raise ArgumentError(
                f"`{self._callee.name}` was compiled for other arguments: "
                f"{first_difference(self.layout, layout)}. Lower it again for these."
            )
        return self._run(call, self._variant, compiled)

    def _with_statics(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """JAX's compiled functions are called without their static arguments. Either way works."""
        form, positional, named = self.form, list(args), {}
        is_short = len(args) + len(kwargs) < form.count + len(form.keywords)
        for root, value in self._static.items() if is_short else ():
            if root < form.count:
                positional.insert(root, value)
            else:
                named[form.keywords[root - form.count]] = value
        named |= kwargs
        in_order = {name: named[name] for name in form.keywords if name in named}
        return tuple(positional), in_order | named

    def as_arguments(self, flat_values: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Give something that JAX has for each array the structure of the arguments."""
        roots = dict(enumerate(roots_of(rebuild(self.layout, flat_values[0]))))
        form = self.form
        args = tuple(roots[at] for at in range(form.count) if at not in form.static)
        named = enumerate(form.keywords, form.count)
        return args, {name: roots[at] for at, name in named if at not in form.static}


class _Stage:
    """Whatever is not defined here is the JAX stage's, and speaks of the flat arrays."""

    def __init__(self, stage: Any, execution: Execution, out_info: Output) -> None:
        self._stage, self._execution, self._out_info = stage, execution, out_info

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stage, name)

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Stage":
        """The stage of a method or a partial is called without their arguments, as they are."""
        self._execution.args, self._execution.kwargs = args, kwargs
        return self

    @property
    def args_info(self) -> Any:
        return self._execution.as_arguments(self._stage.args_info)

    @property
    def out_info(self) -> Any:
        """The function's result, with a `jax.ShapeDtypeStruct` for each array."""
        outcome, values = self._out_info
        return abstract_result(self._execution.inputs, outcome, list(map(to_abstract, values)))


class Compiled(_Stage):
    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._execution(self._stage, args, kwargs)

    @property
    def input_shardings(self) -> Any:
        return self._execution.as_arguments(self._stage.input_shardings)

    @property
    def output_shardings(self) -> Any:
        inputs = self._stage.input_shardings[0]
        return abstract_result(inputs, self._out_info[0], self._stage.output_shardings[1])


class Lowered(_Stage):
    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        return Compiled(self._stage.compile(*args, **kwargs), self._execution, self._out_info)


class Traced(_Stage):
    def lower(self, **options: Any) -> Lowered:
        return Lowered(self._stage.lower(**options), self._execution, self._out_info)
