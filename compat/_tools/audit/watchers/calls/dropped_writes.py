"""The writes that Flax's own transforms lose in legacy mode."""

from collections.abc import Iterable, Iterator

from compat._core.call.outcome import Outcome
from compat._tools.audit.journal import Observation
from compat._tools.audit.watchers.calls import plain_containers, state_leaves
from compat._tools.findings.codes import Code
from compat._tools.flax_options import PLAIN_CONTAINER
from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds
from compat_engine.objects.layout import Layout
from compat_engine.prefixes.specs import ANY

_LOOPS = ("scan", "while_loop", "fori_loop")
"""For these, a new value in a plain container is the next carry."""
_ABSTRACT = ("eval_shape", "make_jaxpr")
"""These write nothing back, in `compat` either."""


def find(transform: str, outcome: Outcome) -> Iterator[Observation]:
    changes, layout = outcome.changes, outcome.changes.before

    if transform in _ABSTRACT:
        return

    def dropped(index: int, what: str) -> Observation:
        return _dropped(transform, what, layout.name(index))

    def is_in_plain_container(index: int) -> bool:
        holders = [layout.entries[above] for above in (index, *layout.ancestors(index))]
        return not any(holder.kind.is_node for holder in holders)

    for index in changes.writes:
        spec = outcome.prefixes.specs[index] if outcome.prefixes else ANY
        if transform == "scan" and spec is None:
            yield dropped(index, "broadcast state")
        elif transform not in _LOOPS and is_in_plain_container(index):
            yield _of_container(transform, layout, index)
    for index in changes.edits:
        if is_in_plain_container(index):
            yield _of_container(transform, layout, index)
        elif transform == "jit" and layout.entries[index].kind in kinds.VARIABLES:
            old, new = layout.entries[index], changes.after.entries[index]
            if old.kind.tag(old.aux, old.keys) != new.kind.tag(new.aux, new.keys):
                yield dropped(index, "a Variable's metadata")


def of_copies(
    transform: str, outcome: Outcome, written: Iterable[int], *, is_wrapped: bool
) -> Iterator[Observation]:
    """The writes that this run dropped, as Flax does, and that the migrated program would keep."""
    changes = outcome.changes
    for index in written:
        stays_a_copy = is_wrapped or index in changes.renewed  # as a loop's carry is
        if not stays_a_copy or _is_in_state_leaf(changes.before, index):
            yield _of_container(transform, changes.before, index)


def _is_in_state_leaf(layout: Layout, index: int) -> bool:
    classes = (layout.entries[above].cls for above in (index, *layout.ancestors(index)))
    return any(map(flax_adapter.is_state_leaf_class, classes))


def _of_container(transform: str, layout: Layout, index: int) -> Observation:
    """No wrapper helps a leaf of a `State`, which from Flax 0.11 is a Variable."""
    name = layout.name(index)
    if _is_in_state_leaf(layout, index):
        return _dropped(transform, "a leaf of a State", name, f"write to {state_leaves.COPY}")
    return _dropped(transform, PLAIN_CONTAINER, name, plain_containers.FIX)


def _dropped(transform: str, what: str, path: str, fix: str = "") -> Observation:
    message = f"Flax's {transform} drops a write to {what}, and compat keeps it"
    return Observation(Code.DROPPED_WRITE, "tree", (path,), fix, message)
