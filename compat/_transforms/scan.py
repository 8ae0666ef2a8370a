"""`scan`: a loop over an axis."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from compat._core.call import boundary, guards
from compat._core.call.boundary import Body, StepResult
from compat._core.call.by_value import copied
from compat._core.call.outcome import Output
from compat._core.call.transformed import Cached, Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._reexports import Carry
from compat._transforms._shared.control_flow import programs
from compat._transforms._shared.control_flow.loops import check_loop_edits
from compat._transforms._shared.control_flow.replacements import after_loop
from compat._transforms._shared.control_flow.write_set import WriteSet, uncached
from compat._transforms._shared.decorators import SameType, transform
from compat._transforms._shared.mapping import axes
from compat._transforms._shared.mapping.axes import Axes
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ControlFlowError, PrefixError
from compat_engine.objects.rebuild import with_new_containers, with_states_copied
from compat_engine.prefixes.annotations import is_axis
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import Branch, Prefix, Spec
from graph_mode import rng_restarts


class _Position(enum.Enum):
    SOLE = enum.auto()
    """That of a carry that is the only argument, or the whole result."""


_SOLE: Final = _Position.SOLE


class ScanOptions(TypedDict, total=False):
    length: int | None
    reverse: bool
    unroll: int | bool
    _split_transpose: bool


def _below(spec: Spec) -> Iterable[Spec]:
    if isinstance(spec, Branch):
        for child in spec.children.values():
            yield child
            yield from _below(child)


def _carry_position(prefix: Prefix) -> int | _Position | None:
    """Where the carry is among the arguments or results."""
    spec = prefix.spec
    if spec is Carry:
        return _SOLE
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


class Scan(axes.OverAxis, Cached[tuple[Function, Assignment]]):
    """It keeps its trace, as Flax's does. One that is made anew finds the compiled program."""

    _markers = (None, Carry)

    def __init__(self, function: Function, flags: Flags, over: Axes, options: ScanOptions) -> None:
        super().__init__(function, flags, over)
        self._carry_in, self._carry_out = map(_carry_position, (self._in_axes, self._out_axes))
        if (self._carry_in is None) != (self._carry_out is None):
            raise PrefixError(
                "If one of in_axes or out_axes has Carry, the other must also have Carry. "
                "Without a carry, pass for instance `in_axes=0, out_axes=0`."
            )
        _check_out_axes(self._out_axes)
        self._in_axes.spec = rng_restarts.with_restarts(self._in_axes.spec)
        self._positions_needed = self._positions_needed or (1 if self._carry_in is _SOLE else 0)
        self._options = options

    def _assign(self, call: Call) -> Assignment:
        spec, count = self._in_axes.spec, len(call.pattern.positional)
        if self._carry_in is _SOLE and count != 1:
            raise PrefixError(
                f"When in_axes=Carry, the function must take exactly one argument, not {count}. "
                "Give `in_axes` a tuple with an entry for each."
            )
        keywords = None if spec is Carry or isinstance(spec, Branch) else spec
        specs = self._specs(call, self._in_axes, keywords=keywords)
        return call.assign(specs, "in_axes")

    def _carry_root(self, call: Call) -> int | None:
        if (position := self._carry_in) is None:
            return None
        return call.pattern.positional[0 if position is _SOLE else position]

    def _build(self, call: Call, prefixes: Assignment | None) -> tuple[Function, Assignment]:
        assert prefixes is not None
        pattern, layout = call.pattern, call.flat.layout
        root, position = self._carry_root(call), self._carry_out
        guards.require_array_arguments(call.flat)
        out_spec, name = self._out_axes.spec, self._callee.name

        def invoke(function: Function, roots: list[object]) -> object:
            result = pattern.invoke(function, roots)
            if root is None or position is None:
                return with_states_copied(result)
            if position is _SOLE:
                return StepResult(None, root, result)
            if not isinstance(result, (tuple, list)) or len(result) != len(out_spec.children):
                raise ControlFlowError(
                    f"`out_axes` has {len(out_spec.children)} entries, so `{name}` must return a "
                    "tuple of that many. If it returns only the carry, pass `out_axes=Carry`."
                )
            return StepResult(
                with_states_copied(_replace_at(result, position, None)), root, result[position]
            )

        body = self._mapped_body(call, prefixes, invoke=invoke, is_loop_step=True)
        loop = self._loop(body, prefixes, -1 if root is None else layout.roots[root])
        return programs.compiled_by_structure(name, loop), prefixes

    def _loop(self, body: Body, prefixes: Assignment, carry: int) -> "Loop":
        return Loop(body, prefixes, carry, self._options)

    def _run(self, call: Call) -> object:
        (program, prefixes), _ = self._program(call)
        length = self._options["length"]
        try:
            outcome, values = program(*call.flat.leaves)
        except (TypeError, ValueError, IndexError, AssertionError):
            axes.check_sizes(call.flat, prefixes.of_leaves(), length)
            raise
        outcome = after_loop(outcome, lambda: _has_steps(call.flat.leaves, prefixes, length))
        result, objects = boundary.finish(call.flat, outcome, values)
        root, layout = self._carry_root(call), call.flat.layout
        if root is None or self._carry_out is None:
            return result
        carry = with_new_containers(layout, layout.roots[root], objects)
        if self._callee.by_value:
            carry = copied(carry)
        return carry if self._carry_out is _SOLE else _replace_at(result, self._carry_out, carry)


def _has_steps(leaves: Sequence[Any], prefixes: Assignment, length: int | None) -> bool:
    pairs = zip(leaves, prefixes.of_leaves(), strict=True)
    return next((np.shape(leaf)[axis] for leaf, axis in pairs if is_axis(axis)), length) != 0


def _replace_at(items: Any, position: int, value: object) -> object:
    replaced = [*items[:position], value, *items[position + 1 :]]
    return getattr(type(items), "_make", type(items))(replaced)


class Loop:
    """Mapped leaves are sliced, written ones are carried, and the others are constants."""

    def __init__(self, body: Body, prefixes: Assignment, carry: int, options: ScanOptions) -> None:
        self.layout, self.traced = body.layout, body.traced_once()
        self.carry, self.options = carry, options
        specs = {index: prefixes.specs[index] for index in body.layout.leaves}
        self.mapped = {index: axis for index, axis in specs.items() if is_axis(axis)}
        self.restarting = {
            index for index, axis in specs.items() if axis is rng_restarts.Axis.RESTART
        }

    def __call__(self, *leaves: object) -> Output:
        numbers, state = (
            self.layout.leaf_numbers,
            WriteSet(self.layout, leaves, self.carry, self.mapped),
        )
        xs = [_move(leaves[numbers[index]], axis, 0) for index, axis in self.mapped.items()]

        def step(
            carry: list[object], slices: list[object]
        ) -> tuple[list[object], dict[int, object]]:
            current = state.leaves_with(carry, skip=self.restarting)
            for index, value in zip(self.mapped, slices, strict=True):
                current[numbers[index]] = value
            state.expect(zip(state.indices, carry, strict=True))
            carry, outputs = state.step(self.traced, current)
            check_loop_edits(state.outcomes[-1])
            carried = set(state.indices)
            return carry, {index: value for index, value in outputs.items() if index not in carried}

        def attempt() -> tuple[list[object], dict[int, object]]:
            return jax.lax.scan(uncached(step), state.initial(), xs, **self.options)

        carry, stacked = state.settle(attempt, "the steps of a scan")
        outcome, carried = state.outcomes[-1], dict(zip(state.indices, carry, strict=True))
        values = []
        for index, axis in zip(outcome.changes.outputs, outcome.output_prefixes(), strict=True):
            if index not in carried and not is_axis(axis):
                name = outcome.changes.after.name(index)
                raise PrefixError(f"Cannot broadcast output state: give `{name}` an axis.")
            values.append(carried[index] if index in carried else _move(stacked[index], 0, axis))
        return outcome, values


def _move(array: Any, source: int, destination: int) -> object:
    return array if source == destination else jnp.moveaxis(array, source, destination)


@transform(SameType)
def scan(
    f: Function,
    *,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    in_axes: object = (Carry, 0),
    out_axes: object = (Carry, 0),
    transform_metadata: Mapping[str, object] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Run a function on the slices of an axis in turn, handing a carry from step to step.

    Each argument is sliced, carried or broadcast. Writes to broadcast state also pass from step to
    step, as in a Python loop. A step must keep the structure, shapes and types of its carry, and
    return the carry's modules where they came in. Use it as `scan(f, ...)` or as a decorator.

    Args:
        f: One step. By default it is `f(carry, x)` and returns `(carry, y)`.
        length: The number of steps. It is needed only if no array is sliced.
        reverse: Whether to go from the last slice to the first. The results keep the slices' order.
        unroll: How many steps one round of the compiled loop holds. True means all of them.
        _split_transpose: Passed to `jax.lax.scan`, where it is experimental.
        in_axes: A tuple with an entry for each positional argument: an int slices that axis, None
            broadcasts, and `compat.Carry` marks the one carry. A `compat.prefix` treats the parts
            of a module differently. Keyword arguments that the tuple does not cover are broadcast.
            A single int slices every argument, and a single `Carry` is for a step of one argument.
        out_axes: For each result, the axis to stack it on, or `compat.Carry`. It has a `Carry`
            exactly if `in_axes` has one. A single `Carry` is for a step that returns nothing else.
        transform_metadata: `{nnx.PARTITION_NAME: "name"}` gives the axis that name in the sharding
            annotations of the mapped Variables.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function that takes the first carry and the whole arguments. It gives the last carry and
        the stacked results, in the order of `out_axes`.

    Modes:
        Only legacy mode lets a step add or replace state that has an axis, such as sown values. No
        mode allows other changes of structure. Only legacy mode takes a `StateAxes`: RNG state that
        it maps to None gives every step the same keys. Tree mode refuses shared objects. See
        docs/modes.md, also for modules that the function captures.

    Example:
        Pass an input through a stack of four layers.

        >>> keys = jax.random.split(jax.random.key(0), 4)
        >>> stack = compat.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(keys)
        >>> @compat.scan(in_axes=(compat.Carry, 0), out_axes=(compat.Carry, 0))
        ... def forward(x, layer):
        ...     x = layer(x)
        ...     return x, x.max()
        >>> y, peaks = forward(jnp.ones(3), stack)
        >>> y.shape, peaks.shape
        ((3,), (4,))
    """
    options: ScanOptions = {"length": length, "reverse": reverse, "unroll": unroll}
    if _split_transpose:
        options["_split_transpose"] = True
    over = Axes(in_axes, out_axes, transform_metadata)
    return Scan(f, Flags(graph, graph_updates), over, options).for_user()
