"""What the loops share: taking a step, and the changes that a step may make."""

from collections.abc import Callable, Sequence

from compat._core.call.outcome import Outcome, Output
from compat._transforms._shared.control_flow.operands import Traced
from compat._transforms._shared.control_flow.write_set import WriteSet
from compat_engine.changes.changes import EditedKey
from compat_engine.changes.collect import no_changes
from compat_engine.errors import ControlFlowError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Layout, Slot, listing
from compat_engine.prefixes.annotations import is_axis


def advance(
    state: WriteSet, body: Traced, carry: list[object], leaves: list[object]
) -> list[object]:
    state.expect(zip(state.indices, carry, strict=True))
    carry = state.step(body, leaves)[0]
    check_loop_edits(state.outcomes[-1])
    return carry


def loop_output(layout: Layout, state: WriteSet, attempt: Callable[[], Sequence[object]]) -> Output:
    """`attempt` gives the last state. Whatever it gives after that follows the outputs."""
    final = state.settle(attempt, "the steps of a loop")
    # With `jax.disable_jit`, a loop of no steps never calls its body.
    outcome = state.outcomes[-1] if state.outcomes else Outcome(no_changes(layout))
    carried = dict(zip(state.indices, final, strict=False))
    return outcome, [*map(carried.get, outcome.changes.writes), *final[len(carried) :]]


def _fills_placeholder(key: EditedKey) -> bool:
    """Whether state takes the place of a static value, as a cache takes that of None."""
    return key.new is not None and key.old is not None and key.old < 0


def check_loop_edits(outcome: Outcome) -> None:
    """A step is traced once, so it can only add or replace state that is stacked over the steps."""
    changes, prefixes = outcome.changes, outcome.prefixes

    def is_stacked(layout: Layout, slot: Slot | None) -> bool:
        if slot is None:
            return True
        leaves = layout.leaves_below(slot)
        return (
            prefixes is not None
            and bool(leaves)
            and all(is_axis(prefixes.specs[i]) for i in leaves)
        )

    for index in changes.edits:
        old, new = changes.before.entries[index], changes.after.entries[index]
        keys = list(changes.edited_keys(index))
        if old.kind in kinds.VARIABLES:
            is_kept = prefixes is not None and is_axis(prefixes.specs[index])
            is_kept &= old.kind.tag(old.aux, old.keys) == new.kind.tag(new.aux, new.keys)
        else:
            is_kept = all(
                is_stacked(changes.after, key.new)
                and (is_stacked(changes.before, key.old) or _fills_placeholder(key))
                for key in keys
            )
        if not (keys and is_kept):
            raise ControlFlowError(
                f"A loop step made a static change:{listing(changes.edit_descriptions(index))}"
                "The step is traced once, so the change cannot be repeated. Make it before the "
                "loop, or keep the value in a Variable of fixed shape. In `scan`, sown values can "
                "be stacked: give their type an axis with `compat.prefix`."
            )
