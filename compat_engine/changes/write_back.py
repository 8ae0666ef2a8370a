"""Applying changes to the caller's objects. Every check comes before the first write."""

import dataclasses
import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.errors import AliasError, CompatError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat, Layout
from compat_engine.objects.rebuild import construct
from compat_engine.plan import native
from compat_engine.plan.picking import picker

_VALUE = flax_adapter.VALUE_FIELD


class CapturedWriteError(CompatError, flax_adapter.TraceContextError):
    """A function wrote to an object that is not among its arguments."""

    target: Any = None
    """The module or Variable, if it is known."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)  # Flax's own would add a link to its docs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args

    @classmethod
    def about(
        cls, subject: str, remedy: str, target: object = None, holder: object = None
    ) -> "CapturedWriteError":
        """`remedy` names what to pass, and `holder` is the plain object that it lies in."""
        message = (
            f"Cannot mutate {subject} from a different trace level: it was captured from outside "
            f"the transformed function, so the write would be lost. Pass {remedy} as an argument "
            "of the function, and of each transformed function around it."
        )
        if holder is not None:
            message += (
                f" The {type(holder).__name__} that holds it is a plain object, which cannot be "
                "passed. If it is an `nnx.Module` instead, it can, and a transform of its method "
                "passes it for you."
            )
        if flax_adapter.HAS_REF_OPTION and isinstance(target, flax_adapter.Variable):
            message += " Or, to write only its value, make the Variable with `ref=True`."
        error = cls(message)
        error.target = target
        return error


class Targets(NamedTuple):
    """The entries that a write-back changes in place."""

    all: tuple[int, ...]
    containers: tuple[int, ...]

    def check(self, flat: Flat) -> None:
        if self.all and (access.thread.listener or jax_adapter.is_tracing()):
            check_trace_level(flat, self.all)
        if self.containers:
            _check_containers_are_distinct(flat, self.containers)


class WritePlan:
    """Where the arrays of some changes go. Worked out once for each trace."""

    def __init__(self, changes: Changes) -> None:
        layout = changes.before
        direct: list[tuple[int, int]] = []
        self.nested: list[tuple[int, int]] = []
        for number, leaf in enumerate(changes.writes):
            parent = layout.places[leaf].parent
            is_direct = (
                parent >= 0
                and layout.entries[parent].kind is kinds.VARIABLE
                and parent not in changes.edits
                and parent not in changes.renewed
            )
            (direct if is_direct else self.nested).append((number, leaf))
        variables = [layout.places[leaf].parent for _, leaf in direct]
        self.pick_variables = picker(variables)
        self.pick_values = picker([number for number, _ in direct])
        self.steps, in_place = _steps(changes, [leaf for _, leaf in self.nested])
        self.replaced = set(self.steps).difference(in_place)
        containers = (index for index in in_place if not layout.entries[index].kind.is_node)
        self.targets = Targets((*variables, *in_place), tuple(containers))
        new = range(len(layout.entries), len(changes.after.entries))
        self.new = [index for index in new if changes.after.entries[index].kind is not kinds.LEAF]
        self.is_simple = not (self.nested or self.steps or self.new)
        self.configs = _configs_handed_on(changes, self.replaced)


def _configs_handed_on(changes: Changes, replaced: set[int]) -> list[tuple[int, int]]:
    """Each config that a new object or the result takes over, by its new and its old position."""
    before, after = changes.before, changes.after
    configs = {id(before.statics[at]): at for at in before.configs}
    kept = (~slot for i in replaced for slot in after.entries[i].slots if slot < 0)
    places = (*kept, *range(len(before.statics), len(after.statics))) if configs else ()
    return [
        (at, configs[id(after.statics[at])]) for at in places if id(after.statics[at]) in configs
    ]


def _with_callers_configs(changes: Changes, flat: Flat) -> Changes:
    """The trace may have been made with equal configs of other objects, which must not leak."""
    values = list(changes.after.statics)
    for at, source in plan_of(changes).configs:
        values[at] = flat.statics[source]
    return dataclasses.replace(changes, after=dataclasses.replace(changes.after, statics=values))


def _is_replaced(changes: Changes, index: int) -> bool:
    return index in changes.renewed or not changes.before.entries[index].is_editable()


def _steps(changes: Changes, leaves: list[int]) -> tuple[list[int], list[int]]:
    """The entries to redo, children first, and those among them that are changed in place."""
    layout = changes.before
    pending = {layout.places[leaf].parent for leaf in leaves} - {-1} | changes.edits.keys()
    heap = sorted(-index for index in pending)
    steps = []
    while heap:
        steps.append(index := -heapq.heappop(heap))
        parent = layout.places[index].parent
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
    return changes.write_plan


def write_back(flat: Flat, changes: Changes, values: Sequence[object]) -> tuple[Any, Sequence[Any]]:
    """Returns the function's result, and the object of each entry afterwards."""
    plan = changes.write_plan or plan_of(changes)
    plan.targets.check(flat)
    if plan.configs:
        changes = _with_callers_configs(changes, flat)
    objects, after = flat.objects, changes.after
    if plan.is_simple:
        result = values[-1] if changes.new_leaves else after.value(changes.result, objects)
        if changes.writes:
            set_fields(plan.pick_variables(objects), _VALUE, plan.pick_values(values))
        return result, objects
    objects = [*objects, *[None] * (len(after.entries) - len(objects))]
    for index, value in zip(changes.new_leaves, values[len(changes.writes) :], strict=True):
        objects[index] = value
    for number, leaf in plan.nested:
        objects[leaf] = values[number]
    construct(after, objects, plan.new)
    in_place = (index for index in plan.steps if index not in plan.replaced)
    own = {i: kind.split(objects[i]) for i in in_place if (kind := after.entries[i].kind).mutable}

    def write() -> None:
        _redo(changes, plan, objects, own)
        set_fields(plan.pick_variables(flat.objects), _VALUE, plan.pick_values(values))

    despite_interrupts(write)
    return after.value(changes.result, objects), objects


def despite_interrupts(action: Callable[[], object]) -> None:
    """After Ctrl-C, or an exit from a signal handler, the action is run again to its end."""
    try:
        action()
    except (KeyboardInterrupt, SystemExit):
        despite_interrupts(action)
        raise


def _set_fields(objects: Sequence[object], name: str, values: Sequence[object], /) -> None:
    """No bytecode runs between two writes, and so no signal handler."""
    deque(map(object.__setattr__, objects, itertools.repeat(name), values), maxlen=0)


set_fields = native.extension.set_fields if native.IS_IN_USE else _set_fields


def _redo(
    changes: Changes, plan: WritePlan, objects: list[Any], own: dict[int, kinds.Parts]
) -> None:
    """`own` has what the objects held before, so that this can be started over at any point."""
    before, after = changes.before, changes.after
    for index in plan.steps:
        entry, obj = after.entries[index], objects[index]
        children = after.children(index, objects)
        if index in plan.replaced:
            objects[index] = entry.kind.build(entry.cls, entry.aux, entry.order, children)
            continue
        aux, order = entry.aux, entry.order
        if index in own:  # the layout's static values are equal to the caller's, not the same
            own_aux, own_order, own_values = own[index]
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
    if listener := access.thread.listener:
        listener.writing(flat.objects[index] for index in targets)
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
        index = layout.places[index].parent
    return index


def _check_containers_are_distinct(flat: Flat, containers: Sequence[int]) -> None:
    """A plain container that is passed twice is two inside, so neither saw the other's writes."""
    counts = Counter(map(id, flat.objects))
    for index in containers:
        if counts[id(obj := flat.objects[index])] > 1:
            names = [flat.layout.name(i) for i, other in enumerate(flat.objects) if other is obj]
            raise AliasError(
                f"One {type(obj).__name__} is passed as `{'` and as `'.join(names)}`, and the "
                "function changes it. Pass it once, or pass a copy."
            )
