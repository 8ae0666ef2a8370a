"""Refusals that keep state which is not an argument from being lost, stale or left traced."""

import contextlib
import traceback
import types
from collections.abc import Iterator
from typing import Any

from compat._core.captures import stored_captures
from tree_mode import flax_adapter, jax_adapter, kinds, statics
from tree_mode.changes import Changes
from tree_mode.errors import ArgumentError, CaptureError, StructureError
from tree_mode.layout import ATTRIBUTE, Flat, Layout
from tree_mode.rebuild import roots_of
from tree_mode.snapshot import OpaqueGuard, Snapshot, holds_tracer
from tree_mode.walk import walk
from tree_mode.writeback import CapturedWriteError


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


def check_returned_captures(changes: Changes, after: Flat, captured: Flat | None) -> None:
    layout, level = changes.after, flax_adapter.TraceState()
    outside = set(map(id, captured.objects)) if captured else set()
    for index in range(len(changes.before.entries), len(layout.entries)):
        obj = after.objects[index]
        # A State is a snapshot on Flax 0.10, so a copy of one is right on every release.
        if layout.entries[index].kind not in kinds.VARIABLES or layout.is_in_state(index):
            continue
        if id(obj) in outside or flax_adapter.created_at(obj) != level:
            raise CaptureError(
                f"Cannot return captured Variable `{layout.name(index)}`. Cannot extract graph "
                "node from different trace level: the caller would get a copy, not the "
                "object. Pass it as an argument, or return `compat.clone` of it."
            )


def check_new_statics(changes: Changes) -> None:
    """A tracer can leave the function only as a leaf."""
    layout, first_static = changes.after, len(changes.before.statics)
    for index in (*changes.edits, *range(len(changes.before.entries), len(layout.entries))):
        entry = layout.entries[index]
        is_variable = entry.kind in kinds.VARIABLES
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
