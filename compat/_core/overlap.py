"""Objects that a function reaches twice: as an argument, and through a closure."""

from collections.abc import Callable
from typing import Any

import jax

from compat._core.annotations import is_axis
from compat._core.captures import stored_captures
from tree_mode import flax_adapter, jax_adapter, kinds
from tree_mode.assignment import Assignment
from tree_mode.changes import Changes
from tree_mode.errors import CaptureError
from tree_mode.layout import Flat, Layout
from tree_mode.writeback import plan_of

Overlap = tuple[tuple[int, int], ...]
"""The entries of each object that is both an argument and captured."""


def find_overlap(flat: Flat, captured: Flat | None) -> Overlap:
    if captured is None:
        return ()
    outside = {id(captured.objects[index]): index for index in captured.layout.identities}
    passed = ((index, id(flat.objects[index])) for index in flat.layout.identities)
    return tuple((index, outside[key]) for index, key in passed if key in outside)


def check_written_captures(
    changes: Changes,
    prefixes: Assignment | None,
    captured: Flat,
    both: Overlap,
    run_again: Callable[[], list[Any]],
) -> None:
    """Through a closure the function does not see its own writes, so it must not read them."""
    targets = set(plan_of(changes).targets)
    written = [
        (index, other)
        for index, other in both
        if index in targets and not (prefixes and is_axis(prefixes.specs[index]))
    ]
    if written and _reads([captured.objects[other] for _, other in written], run_again):
        index, other = written[0]
        raise CaptureError(
            f"The function writes to its argument `{changes.before.name(index)}` and also reads it "
            f"by closure, as `{captured.layout.name(other)}`, where the write does not show. "
            "Use the argument in both places."
        )


def _reads(nodes: list[Any], run: Callable[[], list[Any]]) -> bool:
    """Whether the function needs these Variables' values. It is tried with only their shapes.

    This call writes them anyway, so no other thread can be relying on them meanwhile.
    """
    if not all(isinstance(node, flax_adapter.Variable) for node in nodes):
        return True
    values, outputs = flax_adapter.raw_values(nodes), list[type]()
    try:
        for node, value in zip(nodes, values, strict=True):
            flax_adapter.set_raw_value(node, jax.tree.map(jax_adapter.to_abstract, value))
        jax.eval_shape(lambda: outputs.extend(map(type, run())))
    except Exception:  # it has just run with the values, so their absence is the cause
        return True
    finally:
        for node, value in zip(nodes, values, strict=True):
            flax_adapter.set_raw_value(node, value)
    return jax.ShapeDtypeStruct in outputs


class _Tripwire:
    """Stands in for a stored function that would read the caller's own Variables."""

    def __init__(self, function: Any, variable: str) -> None:
        self.function, self._variable, self.is_armed = function, variable, True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_armed:
            return self.function(*args, **kwargs)
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        raise CaptureError(
            f"The arguments hold the function `{name}`, which captures `{self._variable}`. It "
            "would miss updates and get no gradient. Make it a method of the module, or have it "
            "take the module as an argument."
        )

    # It may end up inside a GraphDef that the function returns.
    def __eq__(self, other: object) -> bool:
        return self.function is (other.function if isinstance(other, _Tripwire) else other)

    def __hash__(self) -> int:
        return id(self.function) if self.function.__hash__ is None else hash(self.function)


def stored_closures(flat: Flat) -> dict[int, str]:
    """By position among the static values, each function that captures one of these Variables."""
    layout, found = flat.layout, dict[int, str]()
    for function, captures in stored_captures(layout):
        reached = set(map(id, captures.flatten().objects))
        variables = (i for i in layout.identities if layout.entries[i].kind in kinds.VARIABLES)
        index = next((i for i in variables if id(flat.objects[i]) in reached), None)
        if index is not None:
            positions = (at for at, value in enumerate(layout.statics) if value is function)
            found |= dict.fromkeys(positions, layout.name(index))
    return found


def with_tripwires(layout: Layout, closures: dict[int, str]) -> Layout:
    """Only calling such a function is refused: old layers keep their initialisers, unused."""
    wired = layout.copy()
    for at, variable in closures.items():
        wired.statics[at] = _Tripwire(layout.statics[at], variable)
    return wired


def remove_tripwires(changes: Changes, closures: dict[int, str]) -> None:
    own = {id(wire := changes.before.statics[at]): wire for at in closures}
    for values in (changes.before.statics, changes.after.statics):
        values[:] = [value.function if id(value) in own else value for value in values]
    for wire in own.values():
        wire.is_armed = False
