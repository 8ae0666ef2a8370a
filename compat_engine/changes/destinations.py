"""Where the arrays of some changes go, and which objects have to be made again."""

import heapq
from collections.abc import Sequence, Set

from compat_engine.changes.targets import Targets
from compat_engine.objects import kinds
from compat_engine.objects.layout import Layout
from compat_engine.plan.picking import picker


class Destinations:
    """Where the arrays of some changes go. Worked out once for each trace."""

    def __init__(
        self,
        layout: Layout,
        after: Layout,
        writes: Sequence[int],
        renewed: Set[int],
        edits: Set[int],
    ) -> None:
        direct: list[tuple[int, int]] = []
        self.nested: list[tuple[int, int]] = []
        for number, leaf in enumerate(writes):
            parent = layout.places[leaf].parent
            is_direct = (
                parent >= 0
                and layout.entries[parent].kind is kinds.VARIABLE
                and parent not in edits
                and parent not in renewed
            )
            (direct if is_direct else self.nested).append((number, leaf))
        variables = [layout.places[leaf].parent for _, leaf in direct]
        self.pick_variables = picker(variables)
        self.pick_values = picker([number for number, _ in direct])
        self.pick_old_values = picker([leaf for _, leaf in direct])
        self.steps, in_place = _steps(layout, renewed, edits, [leaf for _, leaf in self.nested])
        self.replaced = set(self.steps).difference(in_place)
        containers = (index for index in in_place if not layout.entries[index].kind.is_node)
        self.targets = Targets((*variables, *in_place), tuple(containers))
        new = range(len(layout.entries), len(after.entries))
        self.new = [index for index in new if after.entries[index].kind is not kinds.LEAF]
        self.is_simple = not (self.nested or self.steps or self.new)
        self.configs = _configs_handed_on(layout, after, self.replaced)


def _configs_handed_on(before: Layout, after: Layout, replaced: set[int]) -> list[tuple[int, int]]:
    """Each config that a new object or the result takes over, by its new and its old position."""
    configs = {id(before.statics[at]): at for at in before.configs}
    kept = (~slot for i in replaced for slot in after.entries[i].slots if slot < 0)
    places = (*kept, *range(len(before.statics), len(after.statics))) if configs else ()
    return [
        (at, configs[id(after.statics[at])]) for at in places if id(after.statics[at]) in configs
    ]


def _steps(
    layout: Layout, renewed: Set[int], edits: Set[int], leaves: list[int]
) -> tuple[list[int], list[int]]:
    """The entries to redo, children first, and those among them that are changed in place."""

    def is_replaced(index: int) -> bool:
        return index in renewed or not layout.entries[index].is_editable()

    pending = {layout.places[leaf].parent for leaf in leaves} - {-1} | set(edits)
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
        if is_replaced(index) or is_copy:
            pending.add(parent)
            heapq.heappush(heap, -parent)
    return steps, [index for index in steps if not is_replaced(index)]
