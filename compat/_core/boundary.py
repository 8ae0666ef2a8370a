"""The one boundary: rebuild the arguments, run the function, collect changes, write them back."""

import dataclasses
import functools
import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from compat._core import guards, observer, placement
from compat._core.annotations import AxisAnnotations, is_axis
from compat._core.callee import Callee
from compat._core.modes import Mode
from compat._core.overlap import Overlap, check_written_captures, remove_tripwires, with_tripwires
from tree_mode import flax_adapter, kinds
from tree_mode.assignment import Assignment
from tree_mode.changes import Carried, Changes, collect
from tree_mode.layout import Flat, Layout
from tree_mode.prefixes import ANY, Spec
from tree_mode.rebuild import rebuild, roots_of
from tree_mode.snapshot import Snapshot
from tree_mode.writeback import write_back


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Outcome:
    """The static half of a call's output. JAX caches it with the trace that it came from."""

    changes: Changes
    prefixes: Assignment | None = None

    def output_prefixes(self) -> list[Any]:
        outputs = self.changes.outputs
        return [self.prefixes.specs[i] for i in outputs] if self.prefixes else [ANY] * len(outputs)


Output = tuple[Outcome, list[Any]]
Invoke = Callable[[Callable[..., Any], list[Any]], Any]
"""Calls the user's function with the rebuilt roots. Gives its result, or a `Step`."""


class Step(NamedTuple):
    result: Any
    carry_root: int
    carry: Any


@dataclasses.dataclass(eq=False)
class Body:
    """The user's function as a function of flat arrays. Holds none of the caller's objects."""

    callee: Callee
    invoke: Invoke
    layout: Layout
    mode: Mode
    overlap: Overlap
    closures: dict[int, str]
    prefixes: Assignment | None = None
    result_prefix: tuple[Spec, str] = (ANY, "")
    annotations: AxisAnnotations | None = None
    returns_only_arrays: bool = True
    may_return_captured: bool = False
    is_checked: bool = True
    """False where an enclosing transform applies the mode's rules."""

    def __call__(self, *leaves: Any) -> Output:
        if not self.closures:
            return self._cross(self.layout, leaves)
        outcome, values = self._cross(with_tripwires(self.layout, self.closures), leaves)
        remove_tripwires(outcome.changes, self.closures)
        return outcome, values

    def _cross(self, layout: Layout, leaves: Sequence[Any]) -> Output:
        backend, captured = self.mode.backend, self.callee.captured()
        inner = rebuild(layout, leaves)
        snapshot = Snapshot(inner)
        annotations = self.annotations
        stripped = annotations.strip(inner, self.prefixes) if annotations and self.prefixes else []
        with self.mode.entered(), guards.protecting(captured, self.layout):
            result = self.invoke(self.callee.function, roots_of(inner))
        if annotations:
            annotations.restore(stripped)
        carried = None
        if isinstance(result, Step):
            carried = Carried(result.carry_root, result.carry, backend.graph_updates)
            result = result.result
        changes, after = collect(snapshot, result, carried, self._sliced)
        if self.is_checked:
            guards.check_new_statics(changes)
            if not self.may_return_captured:
                guards.check_returned_captures(changes, after, captured)
            backend.check_changes(changes)
        prefixes = self.prefixes and self.prefixes.extend(
            changes, after.objects, *self.result_prefix
        )
        if annotations and prefixes and annotations.add(after, prefixes, len(inner.objects)):
            changes, after = collect(snapshot, result, carried, self._sliced)
        if self.overlap and captured:
            again = dataclasses.replace(self, overlap=())
            check_written_captures(
                changes, prefixes, captured, self.overlap, lambda: again(*leaves)[1]
            )
        if self.returns_only_arrays:
            guards.require_arrays(changes.after, changes.outputs, after.leaves)
        return Outcome(changes, prefixes), list(after.leaves)

    @functools.cached_property
    def _sliced(self) -> list[int]:
        """The plain containers that hold mapped arrays, and no state."""
        layout, prefixes = self.layout, self.prefixes
        if not (prefixes and self.annotations):
            return []
        found = []
        for container in layout.plain_containers(*layout.roots):
            below = [(layout.entries[i], prefixes.specs[i]) for i in layout.below(container)]
            if any(e.kind.is_node or flax_adapter.is_state_leaf_class(e.cls) for e, _ in below):
                continue
            if any(entry.kind is kinds.LEAF and is_axis(axis) for entry, axis in below):
                found.append(container)
        return found

    def named(self, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """The body, or a function of the same arrays, under the names that JAX's messages use."""
        target = function or self

        def flat(*leaves: Any) -> Any:
            return target(*leaves)

        flat.__name__ = flat.__qualname__ = self.callee.name
        if self._signature:
            flat.__signature__ = self._signature  # type: ignore[attr-defined]
        return flat

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        if len(self.layout.leaves) > 64:  # JAX binds signatures slowly
            return None
        names: list[str] = []
        for index in self.layout.leaves:
            name = re.sub(r"\W+", "_", self.layout.name(index)).strip("_")
            is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in names
            names.append(name if is_usable else f"_{len(names)}")
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def traced_once(self) -> Callable[..., Output]:
        """The body behind JAX's trace cache: for each set of array types it runs only once."""
        return jax.jit(self.named(), inline=True)


class Retry(Exception):
    """Raised inside a trace that has shown the state to be partitioned wrongly.

    The transform starts over with what it has learnt. The user's function does not run again,
    since it is `traced_once`.
    """


def finish(
    flat: Flat,
    outcome: Outcome,
    values: Sequence[Any],
    placed: Mapping[int, Any] | None = None,
) -> tuple[Any, Sequence[Any]]:
    """Update the caller's objects. Returns the result, and the object of each entry.

    `placed` has the sharding that some of the caller's arrays are to be given.
    """
    if observer.active:
        observer.active.finished(flat, outcome)
    if placed:
        flat = placement.place_unwritten(flat, outcome.changes, placed)
    return write_back(flat, outcome.changes, values)
