"""The one boundary: rebuild the arguments, run the function, collect changes, write them back."""

import dataclasses
import functools
import inspect
import keyword
import re
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax

from compat._core.call import difference_warnings, guards, observer
from compat._core.call.by_value import call_by_value
from compat._core.call.callee import Callee
from compat._core.call.history import Trace
from compat._core.call.outcome import Outcome, Output
from compat._core.captures.overlap import Overlap, StoredReads, WrittenReads
from compat._core.captures.traces import Traces
from compat._core.captures.watch import Watch
from compat._core.function import Function
from compat._core.modes.choice import Mode
from compat_engine.adapters import jax_adapter
from compat_engine.backend import Placement
from compat_engine.changes.collect import Carried, collect
from compat_engine.changes.snapshot import Snapshot
from compat_engine.changes.write_back import write_back
from compat_engine.objects.layout import Flat, Layout
from compat_engine.objects.rebuild import rebuild, roots_of
from compat_engine.prefixes.annotations import AxisAnnotations
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import ANY, Spec

T = TypeVar("T")
Invoke = Callable[[Callable[..., Any], list[Any]], Any]
"""Calls the user's function with the rebuilt roots. Gives its result, or a `StepResult`."""


class StepResult(NamedTuple):
    """What the step of a loop returned, with its carry set apart."""

    result: object
    carry_root: int
    carry: object


_ANY_ARRAYS = inspect.signature(lambda *leaves: None)

arguments: ContextVar[Flat | None] = ContextVar("arguments", default=None)
"""Those of the innermost call. JAX may trace a body that was built for an earlier one."""


def with_arguments(flat: Flat, action: Callable[..., T], *args: object) -> T:
    """Every call of a `Body` has to be made inside this."""
    token = arguments.set(flat)
    try:
        return action(*args)
    finally:
        arguments.reset(token)


@dataclasses.dataclass(eq=False)
class Body:
    """The user's function as a function of flat arrays. Holds none of the caller's objects."""

    callee: Callee
    invoke: Invoke
    layout: Layout
    mode: Mode
    traces: Traces | None = None
    """None if the trace is not kept."""
    prefixes: Assignment | None = None
    result_prefix: tuple[Spec, str] = (ANY, "")
    annotations: AxisAnnotations | None = None
    returns_only_arrays: bool = True
    may_return_captured: bool = False
    is_loop_step: bool = False
    writes_back: bool = True
    is_checked: bool = True
    """False where an enclosing transform applies the mode's rules."""

    def __call__(self, *leaves: object) -> Output:
        if self.traces is None or jax_adapter.jit_is_disabled():
            return self._cross(leaves)
        trace = Trace(self.layout, list(map(jax_adapter.typeof, leaves)), self.mode)
        self.callee.history.before(trace, self.traces.replaces, is_new_layout=not self.traces.count)
        output = self._cross(leaves, self.traces)
        self.callee.history.add(trace)
        return output

    def _cross(self, leaves: Sequence[object], traces: Traces | None = None) -> Output:
        backend, function, given = self.mode.backend, self.callee.function, arguments.get()
        if given and given.layout != self.layout:  # a `custom_vjp` rule, after its call is over
            given = None
        layout = given.with_own_configs().layout if given and traces else self.layout
        inner = rebuild(layout, leaves)
        snapshot = Snapshot(inner)
        annotations = self.annotations
        stripped = annotations.strip(inner, self.prefixes) if annotations and self.prefixes else []
        watch = Watch(function, inner, is_kept=bool(traces))
        listener = observer.active.tracing() if observer.active else observer.TraceObserver()
        container_writes = difference_warnings.container_writes()
        if self.callee.by_value:
            function = functools.partial(call_by_value, function, listener)
        with self.mode.entered(), guards.protecting(watch, layout, given):
            result = watch.run(functools.partial(self.invoke, function, roots_of(inner)))
        if annotations:
            annotations.restore(stripped)
        carried, is_captured = None, functools.partial(guards.is_captured, watch)
        if isinstance(result, StepResult):
            carried = Carried(
                result.carry_root, result.carry, backend.carry_may_replace_variables()
            )
            result = result.result
        changes, after = collect(snapshot, result, carried, is_captured)
        if self.is_checked:
            guards.check_new_statics(changes)
            if not self.may_return_captured:
                guards.check_returned_captures(changes, after, watch)
            backend.check_changes(changes)
            if not self.is_loop_step:
                backend.check_replacements(changes)
        prefixes = self.prefixes and self.prefixes.extend(
            changes, after.objects, *self.result_prefix
        )
        if annotations and prefixes and annotations.add(after, prefixes, len(inner.objects)):
            changes, after = collect(snapshot, result, carried, is_captured)
        notes = listener.collected(changes, after)
        watch.finish(after.objects[len(inner.objects) :])
        overlaps: list[Overlap] = []
        if watch.reach.nodes:
            overlaps = [StoredReads(watch, layout), WrittenReads(watch, changes, prefixes)]
        if given:
            for overlap in overlaps:
                overlap.check(given)
        if self.returns_only_arrays:
            guards.require_arrays(changes.after, changes.outputs, after.leaves, "Leave it out")
        if self.writes_back:
            difference_warnings.tell_of_container_writes(self.callee, changes, container_writes)
        if traces:
            traces.add(watch, given or inner, overlaps)
        return Outcome(changes, prefixes, notes), list(after.leaves)

    def named(self, function: Function | None = None) -> Function:
        """The body, or a function of the same arrays, under the names that JAX's messages use."""
        target = function or self

        def flat(*leaves: object) -> object:
            return target(*leaves)

        vars(flat)["__signature__"] = self._signature
        return self.as_users(flat)

    def as_users(self, function: Function) -> Function:
        """Have JAX's errors give the name, file and line of the user's function."""
        name, source = self.callee.name, self.callee.function
        function.__name__ = function.__qualname__ = name
        while isinstance(source := inspect.unwrap(source), functools.partial):
            source = source.func
        if code := getattr(source, "__code__", None):
            # A stand-in, since JAX's caches would keep the function itself alive.
            vars(function)["__wrapped__"] = types.SimpleNamespace(__name__=name, __code__=code)
            vars(function).setdefault("__signature__", _ANY_ARRAYS)
        return function

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        if len(self.layout.leaves) > 64:  # JAX binds signatures slowly
            return _ANY_ARRAYS
        names: list[str] = []
        for index in self.layout.leaves:
            name = re.sub(r"\W+", "_", self.layout.name(index)).strip("_")
            is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in names
            names.append(name if is_usable else f"_{len(names)}")
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def traced_once(self) -> Callable[..., Output]:
        """The body behind JAX's trace cache: for each set of array types it runs only once."""
        return jax.jit(self.named(), inline=jax_adapter.INLINE)


def finish(
    flat: Flat,
    outcome: Outcome,
    values: Sequence[object],
    placement: Placement | None = None,
) -> tuple[Any, Sequence[object]]:
    """Update the caller's objects. Returns the result, and the object of each entry."""
    if observer.active:
        observer.active.finished(flat, outcome)
    if placement:
        flat = placement(flat, outcome.changes)
    return write_back(flat, outcome.changes, values)
