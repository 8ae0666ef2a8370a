"""Turn what the judge has found into the differences of a verdict."""

from typing import NamedTuple

from compat._tools.verify.comparing import wording
from compat._tools.verify.comparing.matching import Paired
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.comparing.verdict import Difference, DifferenceKind, LeafDifference
from compat._tools.verify.recording.events import Event, Kind, Role
from compat._tools.verify.recording.storage import Stored

_CAUSES = {
    Role.WEIGHT: "weights",
    Role.STATE: "state",
    Role.DATA: "data",
    Role.RANDOM: "random keys",
}


class Finding(NamedTuple):
    kind: DifferenceKind
    message: str
    leaves: tuple[LeafDifference, ...] = ()

    def at(self, event: Event | Stored, call: int) -> Difference:
        file, _, line = event.place.rpartition(":")
        return Difference(
            self.kind,
            self.message,
            event.subject.name,
            event.number,
            call if event.subject.kind is Kind.CALL else None,
            file,
            int(line),
            list(self.leaves),
        )


def without_overwritten(
    inputs: Paired, faults: list[Pair], outputs: Paired
) -> tuple[Paired, list[Pair]]:
    """For a call whose outputs agree. A cache may be set up before it, where that was inside."""
    if not (faults or inputs.added):
        return inputs, faults
    agreed = {pair.leaf.path for pair in outputs.pairs if pair.leaf.role is Role.STATE}
    return (
        inputs._replace(added=[leaf for leaf in inputs.added if agreed.isdisjoint(leaf.names)]),
        [pair for pair in faults if pair.leaf.path not in agreed],
    )


def in_inputs(inputs: Paired, faults: list[Pair], *, is_first: bool) -> Finding | None:
    if lacking := one_sided(inputs):
        return Finding("missing leaf", "its arguments have other leaves", lacking)
    if not faults:
        return None
    roles = {pair.leaf.role for pair in faults}
    causes = ", ".join(cause for role, cause in _CAUSES.items() if role in roles)
    causes = causes.replace("weights", "initial weights") if is_first else causes
    return Finding("inputs", f"the inputs already differed ({causes})", _described(faults, []))


def in_outputs(inputs: Paired, outputs: Paired, faults: list[Pair]) -> Finding | None:
    if lacking := one_sided(outputs):
        return Finding("missing leaf", "it ends with other leaves", lacking)
    if not (found := _described(faults, inputs.pairs)):
        return None
    if streams := one_sided(inputs, random=True):
        message = "the inputs already differed (random keys), and so do the outputs"
        return Finding("inputs", message, (*streams, *found))
    return Finding("outputs", "the same inputs gave another output", found)


def in_module(state: Paired, faults: list[Pair]) -> Finding | None:
    if lacking := one_sided(state):
        return Finding("missing leaf", "it ends with other leaves", lacking)
    return Finding("module", "it ends in another state", _described(faults, [])) if faults else None


def one_sided(paired: Paired, *, random: bool = False) -> tuple[LeafDifference, ...]:
    """Which layers keep a stream differs by release. If that matters, so do the outputs."""
    sides = {"only in the recording": paired.missing, "only now": paired.added}
    return tuple(
        LeafDifference(leaf.names[0], side)
        for side, leaves in sides.items()
        for leaf in leaves
        if (leaf.role is Role.RANDOM) == random
    )


def _described(faults: list[Pair], inputs: list[Pair]) -> tuple[LeafDifference, ...]:
    """The weights first, and the largest of them."""
    before = {(pair.leaf.path, pair.leaf.old.shape): pair for pair in inputs} if faults else {}
    ranked = sorted(faults, key=lambda it: (it.leaf.role is not Role.WEIGHT, -it.relative_gap))
    return tuple(
        LeafDifference(
            pair.leaf.path,
            wording.of_difference(pair, before.get((pair.leaf.path, pair.leaf.old.shape))),
            pair.relative_gap if pair.leaf.is_alike else None,
        )
        for pair in ranked
    )
