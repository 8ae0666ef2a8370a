"""Refusals that keep state which is not an argument from being lost, stale or left traced."""

import contextlib
import traceback
import types
from collections.abc import Iterator
from typing import Any

from compat._core.annotations import is_axis
from compat._core.captures import stored_captures
from tree_mode import flax_adapter, jax_adapter, kinds, statics
from tree_mode.changes import Changes
from tree_mode.errors import ArgumentError, CaptureError, StructureError
from tree_mode.layout import ATTRIBUTE, Flat, Layout
from tree_mode.prefixes import Assignment
from tree_mode.rebuild import roots_of
from tree_mode.snapshot import OpaqueGuard, Snapshot, holds_tracer
from tree_mode.walk import walk
from tree_mode.writeback import CapturedWriteError, plan_of


def _captured_write(layout: Layout, index: int, target: Any) -> CapturedWriteError:
    name = layout.name(index)
    variable = name.partition(".")[0].partition("[")[0]
    error = CapturedWriteError.about(f"`{name}`", f"`{variable}`")
    error.target = target
    return error


def _target_of(error: Exception) -> Any:
    if isinstance(error, CapturedWriteError):
        return error.target
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = (frame.f_locals.get("self") for frame in reversed(frames))
    return next(filter(statics.is_node, owners), None)


@contextlib.contextmanager
def protecting(captured: Flat | None, layout: Layout) -> Iterator[None]:
    """Undo and refuse writes to captured objects, and tracers put into static ones."""
    opaque = OpaqueGuard(layout.statics)
    hidden = opaque.hidden_nodes()
    for _, captures in stored_captures(layout):
        hidden |= captures.values
    if hidden:
        if captured:
            hidden = dict(zip(captured.layout.names, roots_of(captured), strict=True)) | hidden
        captured = walk(list(hidden.values()), list(hidden), [ATTRIBUTE] * len(hidden))
    snapshot = Snapshot(captured) if captured else None
    try:
        yield
    except flax_adapter.TraceContextError as error:
        target = _target_of(error)
        for index, obj in enumerate(captured.objects if captured else ()):
            if captured and obj is target:
                raise _captured_write(captured.layout, index, target).with_traceback(
                    error.__traceback__
                ) from None
        if isinstance(error, CapturedWriteError):
            raise
        subject = f"a {type(target).__name__}" if target is not None else "an object"
        named = CapturedWriteError.about(subject, "the object that holds it")
        named.target = target
        raise named.with_traceback(error.__traceback__) from None
    finally:
        touched = snapshot.touched() if snapshot else []
        if snapshot:
            snapshot.restore(touched)
        leaked = opaque.undo_leaks()
    if captured and touched:
        raise _captured_write(captured.layout, touched[0], captured.objects[touched[0]])
    if leaked is not None:
        raise StructureError(
            f"The function stored a traced array in a static {type(leaked).__name__} that its "
            "arguments hold. Keep the array in a Variable, or make that class a dataclass."
        )


def check_stored_closures(flat: Flat) -> None:
    """A function that an argument holds would read the caller's Variables, not the traced ones."""
    for function, captures in stored_captures(flat.layout):
        name = getattr(function, "__qualname__", type(function).__name__)
        reached = set(map(id, captures.flatten().objects))
        for index in flat.layout.identities:
            if (
                flat.layout.entries[index].kind in kinds.VARIABLES
                and id(flat.objects[index]) in reached
            ):
                raise CaptureError(
                    f"The arguments hold the function `{name}`, which captures "
                    f"`{flat.layout.name(index)}`. It would miss updates and get no gradient. "
                    "Make it a method of the module, or have it take the module as an argument."
                )


def check_new_objects(changes: Changes, after: Flat, captured: Flat | None) -> None:
    """What leaves the function must have been made in it, with its tracers where they are seen."""
    layout, level = changes.after, flax_adapter.TraceState()
    outside = set(map(id, captured.objects)) if captured else set()
    first_static = len(changes.before.statics)
    for index in (*changes.edits, *range(len(changes.before.entries), len(layout.entries))):
        entry, obj = layout.entries[index], after.objects[index]
        is_variable = entry.kind in kinds.VARIABLES
        is_new = is_variable and index not in changes.edits
        if is_new and (id(obj) in outside or flax_adapter.created_at(obj) != level):
            raise CaptureError(
                f"Cannot return captured Variable `{layout.name(index)}`. Cannot extract graph "
                "node from different trace level: the caller would get a copy, not the "
                "object. Pass it as an argument, or return `compat.clone` of it."
            )
        values = [
            layout.statics[~slot] for slot in entry.slots if slot < 0 and ~slot >= first_static
        ]
        if is_variable or entry.kind is kinds.PYTREE:
            values += entry.aux.values() if is_variable else [entry.aux.node_data()[1]]
        if any(type(value) not in _NO_TRACERS and holds_tracer(value) for value in values):
            raise StructureError(
                f"`{layout.name(index)}` holds a traced array in a static value or in metadata, "
                "which cannot leave the transform. Keep the array in a Variable."
            )


_NO_TRACERS = statics.ATOMS - {types.FunctionType}


def check_written_captures(
    flat: Flat, changes: Changes, captured: Flat, prefixes: Assignment | None
) -> None:
    """Through a closure the function would not have seen its own writes to an argument."""
    outside = set(map(id, captured.objects))
    for index in plan_of(changes).targets:
        is_slice = prefixes is not None and is_axis(prefixes.specs[index])
        if id(flat.objects[index]) in outside and not is_slice:
            other = next(i for i, obj in enumerate(captured.objects) if obj is flat.objects[index])
            raise CaptureError(
                f"The function writes to its argument `{flat.layout.name(index)}` and also reaches "
                f"it by closure, as `{captured.layout.name(other)}`, where the write does not "
                "show. Use the argument in both places."
            )


def require_arrays(layout: Layout, indices: Any, values: Any) -> None:
    for index, value in zip(indices, values, strict=True):
        if not isinstance(value, jax_adapter.ARRAY_CLASSES) and not jax_adapter.is_array_like(
            value
        ):
            is_input = not layout.name(index).startswith("result")
            remedy = "Mark the argument static, or capture it" if is_input else "Leave it out"
            raise ArgumentError(
                f"`{layout.name(index)}` is a {type(value).__name__}, which is not a valid JAX "
                f"type. {remedy}, or register its class as a pytree."
            )
