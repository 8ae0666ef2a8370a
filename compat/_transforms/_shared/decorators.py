"""The two ways to apply a transform, `t(f, **options)` and `t(**options)(f)`, and their types."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from compat._core.call.lifting import TransformedModule, lift
from compat._core.call.public import public
from compat._core.function import F
from compat._transforms._shared.compiling import stages
from compat_engine.errors import UnsupportedError
from compat_engine.objects import recipes

P = ParamSpec("P")
Rest = ParamSpec("Rest")
Options = ParamSpec("Options")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Gives = TypeVar("Gives")


class Jitted(Protocol[P, R_co]):
    """What `jit` returns, for type checkers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __get__(self, instance: None, owner: object = None) -> "Jitted[P, R_co]": ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], R_co]", instance: object, owner: object = None
    ) -> "Jitted[Rest, R_co]": ...
    def trace(self, *args: object, **kwargs: object) -> stages.Traced: ...
    def lower(self, *args: object, **kwargs: object) -> stages.Lowered: ...
    def eval_shape(self, *args: object, **kwargs: object) -> Any: ...
    def clear_cache(self) -> None: ...


class WithRule(Protocol[P, R_co]):
    """What `custom_vjp` returns, for type checkers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def defvjp(
        self,
        fwd: Callable[..., object],
        bwd: Callable[..., object],
        symbolic_zeros: bool = False,
        **options: object,
    ) -> None: ...


class WithForwardRule(Protocol[P, R_co]):
    """What `custom_jvp` returns, for type checkers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def defjvp(self, jvp: F, symbolic_zeros: bool = False) -> F: ...
    def defjvps(self, *jvps: Callable[..., object] | None) -> None: ...


class SameType:
    """The transform gives a function of the same type."""


class AnyResult:
    """It gives one with the same parameters and another result."""


class ResultAndGradient:
    """It gives one that returns the result and something more."""


class Compiles:
    """It gives a `Jitted`."""


class TakesRule:
    """It gives a `WithRule`."""


class TakesForwardRule:
    """It gives a `WithForwardRule`."""


class Transform(Protocol[Options, Gives]):
    """A public transform. `Gives` is one of the six classes above, and picks an overload."""

    @overload
    def __call__(
        self: "Transform[Options, SameType]", f: F, *args: Options.args, **kwargs: Options.kwargs
    ) -> F: ...
    @overload
    def __call__(
        self: "Transform[Options, AnyResult]",
        f: Callable[P, object],
        *args: Options.args,
        **kwargs: Options.kwargs,
    ) -> Callable[P, Any]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]  # no option is a function
        self: "Transform[Options, ResultAndGradient]",
        f: Callable[P, R],
        *args: Options.args,
        **kwargs: Options.kwargs,
    ) -> Callable[P, tuple[R, Any]]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]  # no option is a function
        self: "Transform[Options, Compiles]",
        fun: Callable[P, R],
        *args: Options.args,
        **kwargs: Options.kwargs,
    ) -> Jitted[P, R]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]  # no option is a function
        self: "Transform[Options, TakesRule]",
        fun: Callable[P, R],
        *args: Options.args,
        **kwargs: Options.kwargs,
    ) -> WithRule[P, R]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]  # no option is a function
        self: "Transform[Options, TakesForwardRule]",
        fun: Callable[P, R],
        *args: Options.args,
        **kwargs: Options.kwargs,
    ) -> WithForwardRule[P, R]: ...
    @overload
    def __call__(self, *args: Options.args, **kwargs: Options.kwargs) -> "Transform[[], Gives]": ...


def refusing_other_keywords(function: F) -> F:
    """For a transform that passes none on. JAX may have gained some that we do not know."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function

    @functools.wraps(function)
    def checked(*args: object, **options: object) -> object:
        for name in options:
            if name not in parameters:
                raise UnsupportedError(
                    f"`{function.__name__}` has no option `{name}`. Correct it, or remove it."
                )
        return function(*args, **options)

    return cast(F, checked)


def transform(
    gives: type[Gives],
) -> Callable[[Callable[Concatenate[Any, Options], object]], Transform[Options, Gives]]:
    """Makes `make(function, **options)` public, and callable without the function too."""

    def decorate(make: Callable[..., object]) -> Transform[Options, Gives]:
        signature = inspect.signature(make)
        first = next(iter(signature.parameters))
        make = refusing_other_keywords(make)

        @public
        @functools.wraps(make)
        def either(*args: object, **options: object) -> object:
            if not args and first in options:
                args = (options.pop(first),)
            if not args:
                return functools.partial(either, **options)
            made = make(*args, **options)
            # One that takes a rule can change later, so it equals only itself.
            if isinstance(made, TransformedModule) and gives not in (TakesRule, TakesForwardRule):
                given, lifted = signature.bind(None, *args[1:], **options), lift(args[0])
                given.apply_defaults()
                how = make.__name__, lifted.by_value, given.args, sorted(given.kwargs.items())
                recipes.note_wrapper(made.func, lifted.function, *how)
            return made

        return cast("Transform[Options, Gives]", either)

    return decorate
