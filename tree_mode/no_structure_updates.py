"""The no-structure-update rule: a function may write Variables and arrays, and nothing else."""

from collections.abc import Iterator

from compat_engine.adapters.flax import nnx
from compat_engine.changes.changes import Changes
from compat_engine.errors import StructureError
from compat_engine.objects import kinds
from compat_engine.objects.layout import PLAIN, listing
from tree_mode.remedies import LEGACY_KEYWORDS

_FOR_SOWN_VALUES = (
    " To get sown values out, have the function return `compat.pop(model, nnx.Intermediate)`."
)


def structure_updates(changes: Changes) -> Iterator[int]:
    """The edits that change a module, or which modules and Variables a plain container holds."""
    before, after = changes.before, changes.after
    for index in changes.edits:
        entry = before.entries[index]
        if entry.kind in kinds.VARIABLES:
            continue
        if entry.kind.is_node or not entry.context & PLAIN:
            yield index
            continue
        keys = list(changes.edited_keys(index))
        gone = before.below(*(key.old for key in keys if key.old is not None))
        came = after.below(*(key.new for key in keys if key.new is not None))
        if any(after.entries[below].kind.is_node for below in (*gone, *came)):
            yield index


def replaced_variables(changes: Changes) -> Iterator[int]:
    """Those that gave way to a like one, where the user could have written the value instead."""
    layout = changes.before
    for index in sorted(changes.renewed):
        if layout.entries[index].kind in kinds.VARIABLES and not layout.is_bridged(index):
            holders = (layout.entries[above].cls for above in layout.ancestors(index))
            if not any(issubclass(holder, nnx.State) for holder in holders):
                yield index


def _adds_variable(changes: Changes, index: int) -> bool:
    added = (key.new for key in changes.edited_keys(index) if key.old is None)
    entries = (changes.after.entries[slot] for slot in added if slot is not None and slot >= 0)
    return any(entry.kind in kinds.VARIABLES for entry in entries)


def _refusal(lines: list[str], mode: str, more: str = "") -> StructureError:
    return StructureError(
        f"The function changed the structure of its arguments:{listing(lines)}"
        f"In {mode} mode only Variables and arrays can be written. Make the change outside "
        f"the transform, keep the value in an existing Variable, or pass {LEGACY_KEYWORDS}.{more}"
    )


def check(changes: Changes, mode: str) -> None:
    if updates := list(structure_updates(changes)):
        lines = [line for index in updates for line in changes.edit_descriptions(index)]
        is_sown = any(_adds_variable(changes, index) for index in updates)
        raise _refusal(lines, mode, _FOR_SOWN_VALUES if is_sown else "")


def check_replacements(changes: Changes, mode: str) -> None:
    if names := list(map(changes.before.name, replaced_variables(changes))):
        raise _refusal([f"`{name}` was replaced" for name in names], mode)
