"""Applying changes to the caller's objects. Every check comes before the first write."""

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from tree_mode import flax_adapter, jax_adapter, kinds
from tree_mode.changes import Changes
from tree_mode.errors import AliasError, CompatError
from tree_mode.layout import Flat, Layout
from tree_mode.picking import picker
from tree_mode.rebuild import construct


class CapturedWriteError(CompatError, flax_adapter.TraceContextError):
    """A function wrote to an object that is not among its arguments."""

    target: Any = None
    """The module or Variable, if it is known."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)  # Flax's own would add a link to its docs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args

    @classmethod
    def about(cls, subject: str, remedy: str) -> "CapturedWriteError":
        return cls(
            f"Cannot mutate {subject} from a different trace level: it was captured from outside "
            f"the transformed function, so the write would be lost. Pass {remedy} as an argument "
            "of the function, and of each transformed function around it."
        )


class WritePlan:
    """Where the arrays of some changes go. Worked out once for each trace."""

    def __init__(self, changes: Changes) -> None:
        layout = changes.before
        direct: list[tuple[int, int]] = []
        self.nested: list[tuple[int, int]] = []
        for number, leaf in enumerate(changes.writes):
            parent = layout.places[leaf][0]
            is_direct = (
                parent >= 0
                and layout.entries[parent].kind is kinds.VARIABLE
                and parent not in changes.edits
                and parent not in changes.renewed
            )
            (direct if is_direct else self.nested).append((number, leaf))
        variables = [layout.places[leaf][0] for _, leaf in direct]
        self.pick_variables = picker(variables)
        self.pick_values = picker([number for number, _ in direct])
        self.steps, in_place = _steps(changes, [leaf for _, leaf in self.nested])
        self.targets = variables + in_place
        self.containers = [index for index in in_place if not layout.entries[index].kind.is_node]
        new = range(len(layout.entries), len(changes.after.entries))
        self.new = [index for index in new if changes.after.entries[index].kind is not kinds.LEAF]
        self.is_simple = not (self.nested or self.steps or self.new)


def _is_replaced(changes: Changes, index: int) -> bool:
    return index in changes.renewed or not changes.before.entries[index].is_editable()


def _steps(changes: Changes, leaves: list[int]) -> tuple[list[int], list[int]]:
    """The entries to redo, children first, and those among them that are changed in place."""
    layout = changes.before
    pending = {layout.places[leaf][0] for leaf in leaves} - {-1} | changes.edits.keys()
    heap = sorted(-index for index in pending)
    steps = []
    while heap:
        steps.append(index := -heapq.heappop(heap))
        parent = layout.places[index][0]
        if parent < 0 or parent in pending:
            continue
        # A pytree node may have handed out a copy of its list or dict.
        is_copy = (
            layout.entries[parent].kind is kinds.PYTREE and not layout.entries[index].kind.is_node
        )
        if _is_replaced(changes, index) or is_copy:
            pending.add(parent)
            heapq.heappush(heap, -parent)
    return steps, [index for index in steps if not _is_replaced(changes, index)]


def plan_of(changes: Changes) -> WritePlan:
    if changes.write_plan is None:
        changes.write_plan = WritePlan(changes)
    plan: WritePlan = changes.write_plan
    return plan


def write_back(flat: Flat, changes: Changes, values: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Returns the function's result, and the object of each entry afterwards."""
    plan = plan_of(changes)
    if plan.targets:
        check_trace_level(flat, plan.targets)
    if plan.containers:
        _check_containers_are_distinct(flat, plan.containers)
    objects, after = flat.objects, changes.after
    if plan.is_simple:
        result = values[-1] if changes.new_leaves else after.value(changes.result, objects)
    else:
        objects = [*objects, *[None] * (len(after.entries) - len(objects))]
        for index, value in zip(changes.new_leaves, values[len(changes.writes) :], strict=True):
            objects[index] = value
        for number, leaf in plan.nested:
            objects[leaf] = values[number]
        construct(after, objects, plan.new)
        _redo(changes, plan, objects)
        result = after.value(changes.result, objects)
    variables = plan.pick_variables(flat.objects)
    deque(map(flax_adapter.set_raw_value, variables, plan.pick_values(values)), maxlen=0)
    return result, objects


def _redo(changes: Changes, plan: WritePlan, objects: list[Any]) -> None:
    before, after = changes.before, changes.after
    for index in plan.steps:
        entry, obj = after.entries[index], objects[index]
        children = after.children(index, objects)
        if _is_replaced(changes, index):
            objects[index] = entry.kind.build(entry.cls, entry.aux, entry.order, children)
            continue
        aux, order = entry.aux, entry.order
        if entry.kind.mutable:  # the layout's static values are equal to the caller's, not the same
            own_aux, own_order, own_values = entry.kind.split(obj)
            merged = dict(zip(own_order, own_values, strict=True))
            for key, slot, child in zip(order, entry.ordered_slots, children, strict=True):
                if slot >= 0 or ~slot >= len(before.statics):
                    merged[key] = child
            if index not in changes.edits:
                aux, order = own_aux, own_order
            children = [merged[key] for key in order]
        entry.kind.fill(obj, aux, order, children)
        if type(obj) is not entry.cls:
            object.__setattr__(obj, "__class__", entry.cls)


def check_trace_level(flat: Flat, targets: Sequence[int]) -> None:
    """Refuse writes to objects from outside the current trace. Some Flax releases do not."""
    if not jax_adapter.is_tracing():
        return
    layout, level = flat.layout, flax_adapter.TraceState()
    accepted = None
    for index in targets:
        node = _enclosing_node(layout, index)
        if node < 0 or (made := flax_adapter.created_at(flat.objects[node])) is accepted:
            continue
        if not made == level:  # noqa: SIM201  (old releases define only `==`)
            subject = f"`{layout.name(index)}`"
            error = CapturedWriteError.about(subject, "the object that holds it")
            error.target = flat.objects[node]
            raise error
        accepted = made


def _enclosing_node(layout: Layout, index: int) -> int:
    while index >= 0 and not layout.entries[index].kind.is_node:
        index = layout.places[index][0]
    return index


def _check_containers_are_distinct(flat: Flat, containers: list[int]) -> None:
    """A plain container that is passed twice is two inside, so neither saw the other's writes."""
    counts = Counter(map(id, flat.objects))
    for index in containers:
        if counts[id(obj := flat.objects[index])] > 1:
            names = [flat.layout.name(i) for i, other in enumerate(flat.objects) if other is obj]
            raise AliasError(
                f"One {type(obj).__name__} is passed as `{'` and as `'.join(names)}`, and the "
                "function changes it. Pass it once, or pass a copy."
            )
