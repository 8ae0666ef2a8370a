"""Refusals that keep state which is not an argument from being lost, stale or left traced."""

import contextlib
import traceback
import types
from collections.abc import Iterable, Iterator

from compat._core.captures.overlap import StoredReads
from compat._core.captures.watch import Watch
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.changes.snapshot import OpaqueGuard, holds_tracer
from compat_engine.changes.targets import CapturedWriteError
from compat_engine.errors import ArgumentError, CaptureError, StructureError
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Flat, Layout


def _captured_write(watch: Watch, target: object) -> CapturedWriteError:
    """What to pass is the outermost module from which a walk would reach the target."""
    routes, objects = watch.reach.routes, watch.reach.objects
    linked = (link.route for link in watch.reach.links.values() if link.value is target)
    if not (route := next(linked, routes.get(id(target))) if target is not None else None):
        subject = f"a {type(target).__name__}" if target is not None else "an object"
        return CapturedWriteError.about(subject, "the object that holds it", target)
    at = {id(each): objects[key] for key, each in routes.items()}
    passed, step, holder = route, route, None
    while step.before and "{owner}" in step.label:
        step, owner = step.before, at[id(step.before)]
        if not kinds.kind_of(owner):
            holder = owner if statics.is_users_instance(owner) else None
            break
        passed = step if statics.is_node(owner) else passed
    return CapturedWriteError.about(f"`{route}`", f"`{passed}`", target, holder)


def _target_of(error: Exception) -> object:
    if isinstance(error, CapturedWriteError):
        return error.target
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = (frame.f_locals.get("self") for frame in reversed(frames))
    return next(filter(statics.is_node, owners), None)


@contextlib.contextmanager
def protecting(watch: Watch, layout: Layout, arguments: Flat | None) -> Iterator[None]:
    """Undo and refuse writes to captured objects, and tracers put into static ones."""
    opaque, refusal = OpaqueGuard(layout), None
    try:
        yield
    except flax_adapter.TraceContextError as error:
        target = _target_of(error)
        is_named = isinstance(error, CapturedWriteError) and id(target) not in watch.reach.routes
        refusal = error if is_named else _captured_write(watch, target)
        refusal.__traceback__ = error.__traceback__
    finally:
        written = watch.originals.restore(watch.reach) if watch.is_complete else []
        leaked = opaque.undo_leaks()
    if refusal or written:
        if arguments:  # the better explanation, if it applies
            StoredReads(watch, layout).check(arguments)
        raise refusal or _captured_write(watch, written[0]) from None
    if leaked is not None:
        raise StructureError(
            f"The function stored a traced array in a static {type(leaked).__name__} that its "
            "arguments hold. Keep the array in a Variable, or make that class a dataclass."
        )


def is_captured(watch: Watch, variable: object) -> bool:
    if watch.is_complete and watch.is_outside(variable):
        return True
    return bool(flax_adapter.created_at(variable) != flax_adapter.TraceState())


def check_returned_captures(changes: Changes, after: Flat, watch: Watch) -> None:
    layout = changes.after
    for index in range(len(changes.before.entries), len(layout.entries)):
        obj = after.objects[index]
        # A State is a snapshot on Flax 0.10, so a copy of one is right on every release.
        if layout.entries[index].kind not in kinds.VARIABLES or layout.is_in_state(index):
            continue
        if is_captured(watch, obj):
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
        values = [
            layout.statics[~slot] for slot in entry.slots if slot < 0 and ~slot >= first_static
        ]
        values += entry.aux_values()
        if any(type(value) not in _NO_TRACERS and holds_tracer(value) for value in values):
            raise StructureError(
                f"`{layout.name(index)}` holds a traced array in a static value or in metadata, "
                "which cannot leave the transform. Keep the array in a Variable."
            )


_NO_TRACERS = statics.ATOMS - {types.FunctionType}


def require_arrays(
    layout: Layout,
    indices: Iterable[int],
    values: Iterable[object],
    remedy: str = "Mark the argument static, or capture it",
) -> None:
    for index, value in zip(indices, values, strict=True):
        if not (isinstance(value, jax_adapter.ARRAY_CLASSES) or jax_adapter.is_array_like(value)):
            raise ArgumentError(
                f"`{layout.name(index)}` is a {type(value).__name__}, which is not a valid JAX "
                f"type. {remedy}, or register its class as a pytree."
            )


def require_array_arguments(flat: Flat) -> None:
    require_arrays(flat.layout, flat.layout.leaves, flat.leaves)
