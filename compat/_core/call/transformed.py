"""The front door of every transform that wraps a function."""

import copy
import functools
import types
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from compat._core.call import boundary, difference_warnings, observer
from compat._core.call.boundary import Body
from compat._core.call.callee import Cache, Callee
from compat._core.call.lifting import Bound, TransformedModule, lift
from compat._core.call.outcome import Outcome
from compat._core.call.parameters import CallPattern, Parameters, Selection
from compat._core.call.public import drop_our_frames
from compat._core.captures.traces import Traces
from compat._core.function import Function
from compat._core.modes.choice import Flags, Mode
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.backend import Placement
from compat_engine.errors import CompatError, PrefixError
from compat_engine.objects import statics
from compat_engine.objects.layout import Flat
from compat_engine.plan import shared
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import Branch, Prefix, Spec
from graph_mode.filters import as_rule

Program = TypeVar("Program")
"""What a transform builds around the function for one layout, such as a `jax.jit` of its body."""


class Call(NamedTuple):
    pattern: CallPattern
    mode: Mode
    flat: Flat
    traces: Traces | None = None
    """Those of the program that is being built, if the transform keeps any."""

    def assign(self, specs: Sequence[Spec], option: str) -> Assignment:
        return self.mode.backend.assign(self.flat, specs, option)

    def report(self, outcome: Outcome) -> None:
        """In place of `finish`, for a call that only traces."""
        if observer.active:
            observer.active.finished(self.flat, outcome)

    def finish(
        self, outcome: Outcome, values: Sequence[object], placement: Placement | None = None
    ) -> Any:
        return boundary.finish(self.flat, outcome, values, placement)[0]


class Transformed(flax_adapter.Method):
    """A wrapped function. Subclasses say which JAX function does the work, in `_run`."""

    _keeps_traces = False
    _walks_first = 1
    """A wrapper such as `scan(f)` is mostly made for one call, and needs no plan of its own."""

    def __init__(self, function: Function, flags: Flags, max_traces: int | None = None) -> None:
        lifted = lift(function)
        self._lifted = lifted
        functools.update_wrapper(self, lifted.function, updated=())
        self._take_attributes(lifted.function)
        self._callee = Callee(lifted.function, max_traces, lifted.by_value)
        self._parameters = Parameters(lifted.function, len(lifted.args), lifted.kwargs)
        self._flags = flags
        self._patterns = Cache()
        self._prefixes: list[Prefix] = []
        self._static = Selection()
        self._positions_needed = 0
        self._token = observer.active and observer.active.created()

    def _take_attributes(self, function: Function) -> None:
        """Those that the user set on a function, but not its `lower` or the like."""
        if isinstance(function, (types.FunctionType, functools.partial, Transformed)):
            for name, value in vars(function).items():
                if not name.startswith("_") and not hasattr(type(self), name):
                    setattr(self, name, value)

    def for_user(self) -> Function:
        """What the user gets. The modules in the callable stay outside, as its first arguments."""
        _, args, kwargs, _, is_module = self.__dict__.pop("_lifted")
        if is_module:
            return TransformedModule(self, *args)
        return Bound(self, *args, **kwargs) if args or kwargs else self

    def with_default_flags(self, flags: Flags) -> "Transformed":
        """A twin with the same caches, which falls back on these keywords before the context."""
        twin, own = copy.copy(self), self._flags
        twin._flags = Flags(
            flags.graph if own.graph is None else own.graph,
            flags.graph_updates if own.graph_updates is None else own.graph_updates,
        )
        return twin

    def __repr__(self) -> str:
        return f"<compat {type(self).__name__.lower()} of {self._callee.name}>"

    def _prefix(self, option: str, tree: object) -> Prefix:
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

    def _argument_prefix(self, option: str, tree: object) -> Prefix:
        """An option that is one prefix for all arguments, or a tuple or list with one for each."""
        prefix = self._prefix(option, tree)
        if type(tree) is tuple or type(tree) is list:
            self._positions_needed = len(tree)
        return prefix

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        """`user_facing` and `with_arguments` are written out, since each frame shows in a step."""
        __tracebackhide__ = True
        try:
            call = self._enter(args, kwargs)
            token = boundary.arguments.set(call.flat)
            try:
                return self._run(call)
            finally:
                boundary.arguments.reset(token)
        except Exception as error:
            drop_our_frames(error)
            raise

    def _run(self, call: Call) -> object:
        raise NotImplementedError

    def _enter(
        self, args: tuple[object, ...], kwargs: dict[str, object], only_traces: bool = False
    ) -> Call:
        mode = self._flags.mode()
        if self._positions_needed:
            args, kwargs = self._parameters.to_positions(args, kwargs, self._positions_needed)
        key = (len(args), *kwargs) if kwargs else len(args)
        pattern: CallPattern | None = self._patterns.get(key)
        if pattern is None:
            pattern = CallPattern(
                self._parameters, len(args), tuple(kwargs), self._static, self._walks_first
            )
            pattern = self._patterns.put(key, pattern)
        roots = (*args, *kwargs.values()) if kwargs else args
        planner = pattern.planner
        if (flat := planner.recognise(roots)) is None:
            flat = shared.flatten(roots, planner.names, planner.contexts)
            if self._keeps_traces:
                flat = planner.learn(roots, flat, is_run=not only_traces)
        if only_traces:
            flat = flat._replace(leaves=list(map(jax_adapter.to_traceable, flat.leaves)))
        if observer.active:
            observer.active.called(self._token, [self._callee.function], flat, mode, self._prefixes)
        return tuple.__new__(Call, (pattern, mode, flat, None))  # `Call(...)` runs Python code

    def _admit(self, call: Call) -> None:
        """The checks that hold for every call with this layout."""
        difference_warnings.tell_of_flax_switches(self._callee.function, self._flags)
        for prefix in self._prefixes:
            call.mode.backend.check_prefix(prefix)
        call.mode.backend.check_inputs(call.flat.layout)

    def _body(self, call: Call, invoke: boundary.Invoke | None = None, **options: Any) -> Body:
        invoke = invoke or call.pattern.invoke
        return Body(self._callee, invoke, call.flat.layout, call.mode, call.traces, **options)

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
        pattern, spec = call.pattern, prefix.spec
        roots = [root for root in pattern.positional if lists_static or root not in pattern.static]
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
        for root in (*pattern.hidden, *pattern.static):
            specs[root] = hidden
        return specs


_UNSTABLE = object()
"""Stands for a program whose prefixes have to be worked out at each call."""


class Cached(Transformed, Generic[Program]):
    """A transform that keeps what it builds for each layout, so that JAX's caches are hit."""

    _keeps_traces = True

    def _assign(self, call: Call) -> Assignment | None:
        return None

    def _build(self, call: Call, prefixes: Assignment | None) -> Program:
        raise NotImplementedError

    def _program(self, call: Call) -> tuple[Program, Traces]:
        key = call.pattern, call.flat.layout.key, call.mode
        kept = self._callee.keep(key, call.flat, self._first_build, call)
        if kept[0] is _UNSTABLE and (prefixes := self._assign(call)):
            kept = self._callee.keep(
                (key, statics.fingerprint(prefixes.of_leaves())),
                call.flat,
                lambda traces: self._build(call._replace(traces=traces), prefixes),
            )
        return kept

    def _first_build(self, traces: Traces, call: Call) -> object:
        self._admit(call)
        prefixes = self._assign(call)
        if prefixes and not prefixes.stable:
            return _UNSTABLE
        return self._build(call._replace(traces=traces), prefixes)
