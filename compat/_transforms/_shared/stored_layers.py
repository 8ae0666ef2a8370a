"""Refusals for a layer that a module holds behind a wrapper, where its paths may mislead."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from compat._core.call.lifting import TransformedModule
from compat_engine.errors import StructureError
from compat_engine.objects.layout import Entry, Flat, Layout, Slot
from compat_engine.objects.paths import Path, hidden_variables, path_name, state_paths


def check_trained_is_saved(layout: Layout, roots: Sequence[Slot], trained: Iterable[int]) -> None:
    """Refuse to train a Variable that a module holds only where Flax does not look."""
    hidden = layout.derived(hidden_variables, tuple(roots))
    for index in map(layout.holder, trained) if hidden else ():
        if index in hidden:
            holder = hidden[index]
            raise StructureError(
                f"`{layout.name(index)}` would be trained but never saved: `state`, `split` and "
                f"`eval()` do not look inside `{layout.name(holder)}`, which is a method, a "
                "partial or a plain dataclass. Store the layer itself, and wrap it where you call "
                "it. To keep it frozen, leave it out with `wrt=`."
            )


def _is_transformed(entry: Entry) -> bool:
    return entry.cls is TransformedModule


def _moved_paths(layout: Layout, root: Slot) -> dict[int, tuple[Path, Path]]:
    """The listed path and the own one, for state that is listed under a transform of its layer."""
    if not layout.repeats or not any(map(_is_transformed, layout.entries)):
        return {}
    listed, owns = state_paths(layout, root), state_paths(layout, root, skip=_is_transformed)
    return {index: (listed[index], own) for index, own in owns.items() if listed[index] != own}


def check_filter(flat: Flat, root: Slot, choose: Callable[[Path, Any], object]) -> dict[Path, Path]:
    """A layer that is stored beside its transform has two paths. A filter must treat them alike.

    Returns the layer's own path for each that is listed under the transform.
    """
    moved = _moved_paths(flat.layout, root)
    for index, (path, own) in moved.items():
        if choose(path, flat.objects[index]) != choose(own, flat.objects[index]):
            name = flat.layout.name(root)
            raise StructureError(
                f"`{path_name(name, own)}` is listed as `{path_name(name, path)}`, under a stored "
                "transform of its layer, and the filter tells the two paths apart. Give the "
                "transform a name that sorts after the layer's, or store only one of them."
            )
    return dict(moved.values())
