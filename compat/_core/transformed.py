"""The front door of every transform that wraps a function."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar, overload

from compat._core import boundary, observer
from compat._core.boundary import Body, Outcome
from compat._core.callee import Cache, Callee
from compat._core.lifting import Bound, lift
from compat._core.modes import Flags, Mode
from compat._core.overlap import Overlap, find_overlap, stored_closures
from compat._core.parameters import Form, Parameters, Selection
from compat._core.tracebacks import user_facing
from graph_mode.filters import as_rule
from tree_mode import statics
from tree_mode.assignment import Assignment
from tree_mode.errors import CompatError, PrefixError
from tree_mode.layout import Flat
from tree_mode.prefixes import Branch, Prefix, Spec

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
Options = ParamSpec("Options")


class Call(NamedTuple):
    form: Form
    mode: Mode
    flat: Flat
    captured: Flat | None
    overlap: Overlap

    def report(self, outcome: Outcome) -> None:
        """In place of `finish`, for a call that only traces."""
        if observer.active:
            observer.active.finished(self.flat, outcome)

    def finish(self, outcome: Outcome, values: Sequence[Any], placed: Any = None) -> Any:
        return boundary.finish(self.flat, outcome, values, placed)[0]


class Transformed:
    """A wrapped function. Subclasses say which JAX function does the work, in `_run`."""

    _walks_first = 1
    """Functions such as `grad(f)` are mostly made anew for each call, and need no plan."""

    def __init__(self, function: Any, graph: bool | None, graph_updates: bool | None) -> None:
        lifted = lift(function)
        self._lifted = lifted
        functools.update_wrapper(self, lifted.function, updated=())
        self._callee = Callee(lifted.function)
        self._parameters = Parameters(lifted.function, len(lifted.args), lifted.kwargs)
        self._flags = Flags(graph, graph_updates)
        self._forms = Cache()
        self._prefixes: list[Prefix] = []
        self._static = Selection()
        self._positions_needed = 0
        self._token = observer.active and observer.active.created(self)

    def _public(self) -> Any:
        """What the user gets. The modules in the callable stay outside, as its first arguments."""
        _, args, kwargs = self.__dict__.pop("_lifted")
        return Bound(self, *args, **kwargs) if args or kwargs else self

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compat {type(self).__name__.lower()} of {self._callee.name}>"

    def _prefix(self, option: str, tree: Any) -> Prefix:
        """Read an option, and refuse it now if every mode that the keywords allow would."""
        prefix, errors = Prefix(option, tree, as_rule), []
        backends = self._flags.possible_backends()
        for backend in backends:
            try:
                backend.check_prefix(prefix)
            except CompatError as error:
                errors.append(error)
        if len(errors) == len(backends):
            raise errors[0]
        self._prefixes.append(prefix)
        return prefix

    def _argument_prefix(self, option: str, tree: Any) -> Prefix:
        """An option that is one prefix for all arguments, or a tuple or list with one for each."""
        prefix = self._prefix(option, tree)
        if type(tree) in (tuple, list):
            self._positions_needed = len(tree)
        return prefix

    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._enter(args, kwargs))

    def _run(self, call: Call) -> Any:
        raise NotImplementedError

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        mode = self._flags.mode()
        if self._positions_needed:
            args, kwargs = self._parameters.to_positions(args, kwargs, self._positions_needed)
        key = len(args), *kwargs
        form: Form | None = self._forms.get(key)
        if form is None:
            form = Form(self._parameters, len(args), tuple(kwargs), self._static, self._walks_first)
            form = self._forms.put(key, form)
        flat = form.planner.flatten((*args, *kwargs.values()))
        if observer.active:
            observer.active.called(self._token, [self._callee.function], flat, mode, self._prefixes)
        captured = self._callee.captured()
        return Call(form, mode, flat, captured, find_overlap(flat, captured))

    def _admit(self, call: Call) -> None:
        """The checks that hold for every call with this layout."""
        for prefix in self._prefixes:
            call.mode.backend.check_prefix(prefix)
        call.mode.backend.check_inputs(call.flat.layout)

    def _body(self, call: Call, invoke: boundary.Invoke | None = None, **options: Any) -> Body:
        layout, closures = call.flat.layout, stored_closures(call.flat)
        invoke = invoke or call.form.invoke
        return Body(self._callee, invoke, layout, call.mode, call.overlap, closures, **options)

    def _specs(
        self,
        call: Call,
        prefix: Prefix,
        *,
        keywords: Spec,
        hidden: Spec = None,
        lists_static: bool = True,
    ) -> list[Spec]:
        """One spec for each root. `lists_static` tells if a tuple has entries for static ones."""
        form, spec = call.form, prefix.spec
        roots = [root for root in form.positional if lists_static or root not in form.static]
        each = [spec] * len(roots)
        if isinstance(spec, Branch) and spec.cls in (tuple, list):
            each = list(spec.children.values())
            if len(each) != len(roots):
                raise PrefixError(
                    f"`{prefix.option}` has {len(each)} entries, but `{self._callee.name}` was "
                    f"called with {len(roots)} positional arguments for it. Give one entry each."
                )
        specs = [keywords] * len(call.flat.layout.roots)
        for root, spec in zip(roots, each, strict=True):
            specs[root] = spec
        for root in (*form.hidden, *form.static):
            specs[root] = hidden
        return specs


class Cached(Transformed):
    """A transform that keeps what it builds for each layout, so that JAX's caches are hit."""

    def _assign(self, call: Call) -> Assignment | None:
        return None

    def _build(self, call: Call, prefixes: Assignment | None) -> Any:
        raise NotImplementedError

    def _program(self, call: Call) -> Any:
        callee = self._callee
        callee.drop_stale_programs(call.captured)
        key: tuple[Any, ...] = (call.form, call.flat.layout, call.mode, call.overlap)
        program = callee.program(key, call.flat)
        if program is None:
            self._admit(call)
            prefixes = self._assign(call)
            if prefixes and not prefixes.stable:
                key += (statics.fingerprint(prefixes.of_leaves()),)
            program = callee.program(key, call.flat) or callee.keep(
                key, self._build(call, prefixes), call.flat
            )
        return program


class _Transform(Protocol[Options]):
    @overload
    def __call__(self, f: F, /, *args: Options.args, **kwargs: Options.kwargs) -> F: ...
    @overload
    def __call__(self, *args: Options.args, **kwargs: Options.kwargs) -> Callable[[F], F]: ...


class _AnyResult(Protocol):
    def __call__(self, f: Callable[P, Any], /) -> Callable[P, Any]: ...


class _ReshapingTransform(Protocol[Options]):
    @overload
    def __call__(
        self, f: Callable[P, Any], /, *args: Options.args, **kwargs: Options.kwargs
    ) -> Callable[P, Any]: ...
    @overload
    def __call__(self, *args: Options.args, **kwargs: Options.kwargs) -> _AnyResult: ...


def with_decorator_form(make: Callable[..., Any], name: str | None = None) -> Any:
    """Let `make(function, **options)` be called as `make(**options)(function)` too."""
    signature = inspect.signature(make)
    first = next(iter(signature.parameters))

    @user_facing
    @functools.wraps(make, updated=())
    def either(*args: Any, **options: Any) -> Any:
        if not args and first in options:
            args = (options.pop(first),)
        if not args:
            return functools.partial(either, **options)
        made = make(*args, **options)
        return made._public() if isinstance(made, Transformed) else made

    either.__name__ = either.__qualname__ = name or make.__name__
    either.__module__ = "compat"
    either.__signature__ = signature  # type: ignore[attr-defined]
    return either


def transform(make: Callable[Concatenate[Any, Options], Any]) -> _Transform[Options]:
    """For a transform that keeps the function's parameters and the type of its result."""
    return with_decorator_form(make)  # type: ignore[no-any-return]


def reshaping_transform(
    make: Callable[Concatenate[Any, Options], Any], name: str | None = None
) -> _ReshapingTransform[Options]:
    """For a transform that keeps the function's parameters and returns something else."""
    return with_decorator_form(make, name)  # type: ignore[no-any-return]
