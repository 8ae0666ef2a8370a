"""What the transforms that map over an axis share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compat._core.call.boundary import Body
from compat._core.call.outcome import Outcome
from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat_engine.adapters import jax_adapter
from compat_engine.errors import PrefixError
from compat_engine.objects.layout import Flat, listing
from compat_engine.prefixes.annotations import AxisAnnotations, is_axis
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import Spec


class Axes(NamedTuple):
    """The options of these transforms, as the user gave them."""

    in_axes: object
    out_axes: object
    transform_metadata: Mapping[str, object] | None


class OverAxis(Transformed):
    """A transform with `in_axes` and `out_axes`."""

    _markers: tuple[object, ...] = (None,)
    """What may stand in place of an axis."""

    def __init__(self, function: Function, flags: Flags, axes: Axes) -> None:
        super().__init__(function, flags)
        self._in_axes = self._argument_prefix("in_axes", axes.in_axes)
        self._out_axes = self._prefix("out_axes", axes.out_axes)
        self._annotations = AxisAnnotations(axes.transform_metadata)
        for prefix in self._prefixes:
            for value in prefix.values:
                if not is_axis(value) and not any(value is marker for marker in self._markers):
                    allowed = " or ".join(getattr(m, "__name__", "None") for m in self._markers)
                    raise PrefixError(
                        f"`{prefix.option}` holds {value!r}, but takes only ints, {allowed}."
                    )

    def _assign(self, call: Call) -> Assignment:
        return call.assign(self._specs(call, self._in_axes, keywords=0), "in_axes")

    def _mapped_body(self, call: Call, prefixes: Assignment, **options: Any) -> Body:
        result_prefix = self._out_axes.spec, "out_axes"
        return self._body(
            call,
            prefixes=prefixes,
            result_prefix=result_prefix,
            annotations=self._annotations,
            **options,
        )


def check_sizes(flat: Flat, axes: Sequence[Spec], size: int | None = None) -> None:
    """Refuse arguments whose shapes do not fit the axes, by name."""
    sizes = {} if size is None else {size: f"the given length: {size}"}
    for index, leaf, axis in zip(flat.layout.leaves, flat.leaves, axes, strict=True):
        if not is_axis(axis):
            continue
        shape = np.shape(leaf) if jax_adapter.is_array_like(leaf) else ()
        if not -len(shape) <= axis < len(shape):
            raise PrefixError(
                f"`{flat.layout.name(index)}` is {jax_adapter.describe(leaf)}, which has no axis "
                f"{axis} to map. Broadcast it with None in `in_axes` (for part of a module, with "
                "`compat.prefix`). RNG state can be given an axis with `compat.split_rngs`."
            ) from None
        if shape[axis] not in sizes:
            sizes[shape[axis]] = f"{flat.layout.name(index)}: {shape[axis]} on axis {axis}"
    if not sizes:
        raise PrefixError(
            "`in_axes` maps no array, so the size of the axis is unknown. Map an argument, or pass "
            "`axis_size=` (for `scan`, `length=`)."
        ) from None
    if len(sizes) > 1:
        raise PrefixError(
            f"The mapped axes have inconsistent sizes:{listing(sizes.values())}"
            "Broadcast what should not be mapped, with None in `in_axes`."
        ) from None


def unmapped_but_varying(transform: str, outcome: Outcome, indices: Sequence[int]) -> PrefixError:
    layout = outcome.changes.after
    lines = []
    for index in indices:
        name = layout.name(index)
        lines.append(
            f"at {transform} output {name.rpartition('.')[2]!r} (`{name}`), got axis spec None but "
            "output was batched on axis 0"
        )
    is_result = set(indices) <= set(layout.leaves_below(outcome.changes.result)) - set(
        outcome.changes.writes
    )
    return PrefixError(
        f"A value that is not mapped differs along the mapped axis:{listing(lines)}"
        f"Give it an axis in `{'out_axes' if is_result else 'in_axes'}` (for part of a module, "
        "with `compat.prefix`), or reduce it with "
        "`jax.lax.pmean` and `axis_name=`. For BatchNorm in inference, call `eval()` first."
    )
