"""What the derivative transforms share: choosing leaves, and the call as a function of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compat._core.call.boundary import Body
from compat._core.call.outcome import Outcome
from compat._core.call.transformed import Call
from compat._core.function import Function
from compat._transforms._shared import stored_layers
from compat._transforms._shared.derivatives import tangents
from compat._transforms._shared.refs import RefsByValue
from compat_engine.adapters import jax_adapter
from compat_engine.adapters.flax import nnx
from compat_engine.changes.snapshot import holds_tracer
from compat_engine.errors import ArgumentError, PrefixError, UnsupportedError
from compat_engine.objects.layout import ARGUMENT, Layout, Slot
from compat_engine.objects.rebuild import rebuild_below
from compat_engine.objects.walk import walk
from compat_engine.prefixes.rules import Differentiated, Filter
from compat_engine.prefixes.specs import Spec


def argument_numbers(option: str, argnums: Sequence[Any]) -> dict[int, Any]:
    """For each argument number its `DiffState`, or None."""
    found: dict[int, Any] = {}
    for item in argnums:
        state = item if isinstance(item, nnx.DiffState) else None
        number = state.argnum if state else item
        if not hasattr(type(number), "__index__"):
            raise PrefixError(f"`{option}` takes argument numbers, not {number!r}.")
        if number in found:
            raise PrefixError(f"argnum {number} is repeated in {option}.")
        found[number] = state
    return found


class Differentiable:
    """The call as a function of the selected leaves. All else leaves it as auxiliary output."""

    def __init__(
        self, make_body: Callable[..., Body], call: Call, selected: list[int], has_aux: bool
    ) -> None:
        self._call, self._has_aux = call, has_aux
        self._body = make_body(call, self._invoke, returns_only_arrays=False)
        self._mains: list[object] = []
        self._positions = [call.flat.layout.leaf_numbers[index] for index in selected]
        self._refs = RefsByValue.among(call.flat.leaves, self._positions)
        self._leaves = self._refs.read(call.flat.leaves)
        self.primals = [self._leaves[at] for at in self._positions]

    def _invoke(self, function: Function, roots: list[object]) -> object:
        result = self._call.pattern.invoke(function, roots)
        if self._has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise ArgumentError(
                f"With `has_aux=True`, `{self._body.callee.name}` must return a pair "
                f"(value, aux), not {jax_adapter.describe(result)}."
            )
        self._mains.append(result[0] if self._has_aux else result)
        return result

    def __call__(self, arrays: Sequence[object]) -> tuple[object, list[object]]:
        leaves = list(self._leaves)
        for at, array in zip(self._positions, arrays, strict=True):
            leaves[at] = array
        outcome, values = self._refs.call(self._body, leaves)
        for index, value in zip(outcome.changes.outputs, values, strict=False):
            if not isinstance(value, jax_adapter.Tracer) and holds_tracer(value):
                raise ArgumentError(
                    f"`{outcome.changes.after.name(index)}` is a {type(value).__name__} that holds "
                    "traced arrays. Register its class as a pytree."
                )
        traced = [isinstance(value, jax_adapter.Tracer) for value in values]
        self._outcome: Outcome = outcome
        self._constants = {at: value for at, value in enumerate(values) if not traced[at]}
        main = self._mains[0]  # a guard may have tried the function once more
        self._mains.clear()
        return main, [value if traced[at] else None for at, value in enumerate(values)]

    def flat_output(self, arrays: Sequence[object]) -> tuple[list[object], list[object]]:
        """As `__call__`, for a value that may hold modules."""
        main, aux = self(arrays)
        flat = walk([main], ["result"], [ARGUMENT])
        self.output_layout: Layout = flat.layout
        return list(flat.leaves), aux

    def finish(self, aux: list[object]) -> Any:
        """Write back, and return the function's own result."""
        values = [self._constants.get(at, value) for at, value in enumerate(aux)]
        return self._call.finish(self._outcome, self._refs.write(self._call.flat.leaves, values))


def select(
    call: Call, filters: Mapping[int, Any], wrt: Filter
) -> tuple[list[int], Callable[[Sequence[object]], tuple[object, ...]]]:
    """The leaves to differentiate, and a function that gives their gradients the user's form.

    `filters` has a `DiffState` or None for each differentiated root.
    """
    layout = call.flat.layout
    default = (
        call.mode.backend.default_wrt() if wrt is None else Differentiated(wrt, restarts=False)
    )
    specs: list[Spec] = [False] * len(layout.roots)
    for root, state in filters.items():
        specs[root] = Differentiated(state.filter, restarts=True) if state else default or True
        if isinstance(rule := specs[root], Differentiated):
            stored_layers.check_filter(call.flat, layout.roots[root], rule.choose)
    chosen = call.assign(specs, "argnums").specs
    selected = [index for index in layout.leaves if chosen[index] is True]
    slots: list[Slot] = [layout.roots[root] for root in filters]
    stored_layers.check_trained_is_saved(layout, slots, selected)
    filter_states = wrt is not None

    def present(gradients: Sequence[object]) -> tuple[object, ...]:
        leaves = dict(zip(selected, gradients, strict=True))
        if default:
            return tuple(
                tangents.as_states(layout, slots, leaves, chosen.__getitem__, filter_states)
            )
        return tuple(rebuild_below(layout, slots, leaves))

    return selected, present


def refuse_reduce_axes(reduce_axes: Sequence[object]) -> None:
    if reduce_axes:
        raise UnsupportedError("JAX no longer supports `reduce_axes`. Use `jax.lax.psum`.")
