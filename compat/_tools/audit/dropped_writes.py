"""The writes that Flax's own transforms lose in legacy mode."""

from collections.abc import Iterator

from compat._core.boundary import Outcome
from compat._tools.audit.journal import Observation
from compat._tools.codes import Code
from compat._tools.flax_options import PLAIN_CONTAINER
from compat_engine.adapters import flax_adapter
from compat_engine.objects import kinds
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
        message = f"Flax's {transform} drops a write to {what}, and compat keeps it"
        return Observation(Code.DROPPED_WRITE, "tree", (layout.name(index),), message=message)

    def is_in_plain_container(index: int) -> bool:
        holders = [layout.entries[above] for above in (index, *layout.ancestors(index))]
        return not any(holder.kind.is_node for holder in holders)

    def plain(index: int) -> Observation:
        classes = (layout.entries[above].cls for above in (index, *layout.ancestors(index)))
        is_state = any(map(flax_adapter.is_state_leaf_class, classes))
        return dropped(index, "a leaf of a State" if is_state else PLAIN_CONTAINER)

    for index in changes.writes:
        spec = outcome.prefixes.specs[index] if outcome.prefixes else ANY
        if transform == "scan" and spec is None:
            yield dropped(index, "broadcast state")
        elif transform not in _LOOPS and is_in_plain_container(index):
            yield plain(index)
    for index in changes.edits:
        if is_in_plain_container(index):
            yield plain(index)
        elif transform == "jit" and layout.entries[index].kind in kinds.VARIABLES:
            old, new = layout.entries[index], changes.after.entries[index]
            if old.kind.tag(old.aux, old.keys) != new.kind.tag(new.aux, new.keys):
                yield dropped(index, "a Variable's metadata")
