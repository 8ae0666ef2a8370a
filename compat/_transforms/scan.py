"""`scan`: a loop over an axis."""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from compat._core import boundary, guards
from compat._core.annotations import is_axis
from compat._core.boundary import Body, Output, Step
from compat._core.transformed import Cached, Call, transform
from compat._flax_names import Carry
from compat._transforms import axes
from compat._transforms.write_set import WriteSet, check_loop_edits
from graph_mode.filters import FilterRule
from tree_mode import flax_adapter
from tree_mode.assignment import Assignment
from tree_mode.errors import ControlFlowError, PrefixError
from tree_mode.paths import Path
from tree_mode.prefixes import Branch, Prefix, Spec
from tree_mode.rebuild import with_states_copied


class _Axis(enum.Enum):
    RESTART = "None"
    """Each step starts from the state that the scan was given."""

    def __str__(self) -> str:
        return "None in a StateAxes"


class _RestartingRngs(FilterRule):
    """RNG state that a `StateAxes` broadcasts gives the same keys at each step."""

    def choose(self, path: Path, state: Any) -> Any:
        axis = super().choose(path, state)
        is_rng = isinstance(state, flax_adapter.nnx.RngState)
        return _Axis.RESTART if axis is None and is_rng else axis


def _with_restarts(spec: Spec) -> Spec:
    if isinstance(spec, Branch):
        children = {key: _with_restarts(child) for key, child in spec.children.items()}
        return Branch(spec.cls, children, spec.fallback)
    is_state_axes = isinstance(spec, FilterRule) and spec.legacy_name == "StateAxes"
    return _RestartingRngs(spec.mapping) if is_state_axes else spec


def _below(spec: Spec) -> Iterable[Spec]:
    if isinstance(spec, Branch):
        for child in spec.children.values():
            yield child
            yield from _below(child)


def _carry_position(prefix: Prefix) -> int | None:
    """Where the carry is among the arguments or results; -1 if it is the only one."""
    spec = prefix.spec
    if spec is Carry:
        return -1
    is_sequence = isinstance(spec, Branch) and spec.cls in (tuple, list)
    top = list(spec.children.values()) if is_sequence else [spec]
    for item in top:
        is_module = isinstance(item, Branch) and issubclass(item.cls, flax_adapter.Node)
        if not is_module and any(inner is Carry for inner in _below(item)):
            raise PrefixError(f"Carry must be at the top level of `{prefix.option}`, not nested.")
    positions = [at for at, item in enumerate(top) if item is Carry]
    if len(positions) > 1:
        raise PrefixError(
            f"Found multiple Carry definitions in `{prefix.option}`. Carry one tuple instead."
        )
    return positions[0] if positions else None


def _check_out_axes(prefix: Prefix) -> None:
    for rule in prefix.rules:
        for value, verb in ((None, "broadcast"), (Carry, "carry")):
            if any(choice is value for choice in rule.choices()):
                raise PrefixError(
                    f"Cannot {verb} output state. Got {rule.legacy_name or 'a prefix'} with "
                    f"{getattr(value, '__name__', None)} in `out_axes`. Give every output an axis."
                )
    if any(value is None for value in prefix.values):
        raise PrefixError("Cannot broadcast output state. Got None in `out_axes`: give it an axis.")


class Scan(axes.OverAxis, Cached):
    _markers = (None, Carry)

    def __init__(self, options: dict[str, Any], *common: Any) -> None:
        super().__init__(*common)
        self._carry_in, self._carry_out = map(_carry_position, (self._in_axes, self._out_axes))
        if (self._carry_in is None) != (self._carry_out is None):
            raise PrefixError(
                "If one of in_axes or out_axes has Carry, the other must also have Carry. "
                "Without a carry, pass for instance `in_axes=0, out_axes=0`."
            )
        _check_out_axes(self._out_axes)
        self._in_axes.spec = _with_restarts(self._in_axes.spec)
        self._positions_needed = max(self._positions_needed, self._carry_in == -1)
        self._options = options

    def _assign(self, call: Call) -> Assignment:
        spec, count = self._in_axes.spec, len(call.form.positional)
        if self._carry_in == -1 and count != 1:
            raise PrefixError(
                f"When in_axes=Carry, the function must take exactly one argument, not {count}. "
                "Give `in_axes` a tuple with an entry for each."
            )
        keywords = None if spec is Carry or isinstance(spec, Branch) else spec
        specs = self._specs(call, self._in_axes, keywords=keywords)
        return Assignment.of(call.flat, specs, "in_axes")

    def _carry_root(self, call: Call) -> int | None:
        return None if self._carry_in is None else call.form.positional[max(self._carry_in, 0)]

    def _build(self, call: Call, prefixes: Assignment | None) -> Any:
        assert prefixes is not None
        form, layout, root, position = (
            call.form,
            call.flat.layout,
            self._carry_root(call),
            self._carry_out,
        )
        guards.require_arrays(layout, layout.leaves, call.flat.leaves)
        out_spec, name = self._out_axes.spec, self._callee.name

        def invoke(function: Callable[..., Any], roots: list[Any]) -> Any:
            result = form.invoke(function, roots)
            if root is None or position is None:
                return with_states_copied(result)
            if position < 0:
                return Step(None, root, result)
            if not isinstance(result, (tuple, list)) or len(result) != len(out_spec.children):
                raise ControlFlowError(
                    f"`out_axes` has {len(out_spec.children)} entries, so `{name}` must return a "
                    "tuple of that many. If it returns only the carry, pass `out_axes=Carry`."
                )
            return Step(
                with_states_copied(_replace_at(result, position, None)), root, result[position]
            )

        body = self._mapped_body(call, prefixes, invoke=invoke)
        loop = _Loop(body, prefixes, -1 if root is None else layout.roots[root], self._options)
        return jax.jit(body.named(loop), inline=True), prefixes

    def _run(self, call: Call) -> Any:
        program, prefixes = self._program(call)
        try:
            output = program(*call.flat.leaves)
        except (TypeError, ValueError, IndexError, AssertionError):
            axes.check_sizes(call.flat, prefixes.of_leaves(), self._options["length"])
            raise
        result, objects = boundary.finish(call.flat, *output)
        root, layout = self._carry_root(call), call.flat.layout
        if root is None or self._carry_out is None:
            return result
        carry = layout.value(layout.roots[root], objects)
        return carry if self._carry_out < 0 else _replace_at(result, self._carry_out, carry)


def _replace_at(items: Any, position: int, value: Any) -> Any:
    replaced = [*items[:position], value, *items[position + 1 :]]
    return getattr(type(items), "_make", type(items))(replaced)


class _Loop:
    """Mapped leaves are sliced, written ones are carried, and the others are constants."""

    def __init__(self, body: Body, prefixes: Assignment, carry: int, options: Any) -> None:
        self.layout, self.traced = body.layout, body.traced_once()
        self.carry, self.options = carry, options
        specs = {index: prefixes.specs[index] for index in body.layout.leaves}
        self.mapped = {index: axis for index, axis in specs.items() if is_axis(axis)}
        self.restarting = {index for index, axis in specs.items() if axis is _Axis.RESTART}

    def __call__(self, *leaves: Any) -> Output:
        numbers, state = (
            self.layout.leaf_numbers,
            WriteSet(self.layout, leaves, self.carry, self.mapped),
        )
        xs = [_move(leaves[numbers[index]], axis, 0) for index, axis in self.mapped.items()]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], dict[int, Any]]:
            current = state.leaves_with(carry, skip=self.restarting)
            for index, value in zip(self.mapped, slices, strict=True):
                current[numbers[index]] = value
            state.expect(zip(state.indices, carry, strict=True))
            carry, outputs = state.step(self.traced, current)
            check_loop_edits(state.outcomes[-1])
            carried = set(state.indices)
            return carry, {index: value for index, value in outputs.items() if index not in carried}

        def attempt() -> Any:
            return jax.lax.scan(step, state.initial(), xs, **self.options)

        carry, stacked = state.settle(attempt, "the steps of a scan")
        outcome, carried = state.outcomes[-1], dict(zip(state.indices, carry, strict=True))
        values = []
        for index, axis in zip(outcome.changes.outputs, outcome.output_prefixes(), strict=True):
            if index not in carried and not is_axis(axis):
                name = outcome.changes.after.name(index)
                raise PrefixError(f"Cannot broadcast output state: give `{name}` an axis.")
            values.append(carried[index] if index in carried else _move(stacked[index], 0, axis))
        return outcome, values


def _move(array: Any, source: int, destination: int) -> Any:
    return array if source == destination else jnp.moveaxis(array, source, destination)


@transform
def scan(
    f: Callable[..., Any],
    *,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    in_axes: Any = (Carry, 0),
    out_axes: Any = (Carry, 0),
    transform_metadata: Mapping[str, Any] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Loop over an axis. Each argument is sliced (an int), carried (`Carry`) or broadcast (None).

    Writes to broadcast state are carried from step to step, as in a Python loop.
    """
    options: dict[str, Any] = {"length": length, "reverse": reverse, "unroll": unroll}
    if _split_transpose:
        options["_split_transpose"] = True
    return Scan(options, f, in_axes, out_axes, transform_metadata, graph, graph_updates)
