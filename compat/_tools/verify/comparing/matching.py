"""Pair the leaves of two runs by path, and follow those that have moved."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.verify.comparing.pairs import Match, Pair
from compat._tools.verify.recording.events import Leaf, Reading, Role

_STEP = re.compile(r"\[[^]]*\]|\.?[^.[]+")
_IN_RESULT = re.compile(r"result\b")
_POSITIONS = re.compile(r"^result(\[\d+\])*")


class Paired(NamedTuple):
    pairs: list[Pair]
    missing: list[Leaf]
    added: list[Leaf]


def pair_up(recorded: Reading, current: Reading) -> Paired:
    """An array without contents, such as a tracer that Flax has left behind, counts for nothing."""
    matches, missing, added = _match(recorded.leaves, current.leaves)
    old, new = recorded.fingerprints, current.fingerprints
    return Paired(
        [
            Pair(match, old[match.old_at], new[match.new_at], current.arrays[match.new_at])
            for match in matches
            if old[match.old_at] and new[match.new_at]
        ],
        [recorded.leaves[at] for at in missing if old[at]],
        [current.leaves[at] for at in added if new[at]],
    )


@functools.lru_cache(maxsize=256)
def _match(
    recorded: tuple[Leaf, ...], current: tuple[Leaf, ...]
) -> tuple[list[Match], list[int], list[int]]:
    by_name = {_usual(name): at for at, leaf in enumerate(recorded) for name in leaf.names}
    renumbered = _renumbered_results(recorded, current)
    paths = {(old, new): current[new].names[0] for new, old in renumbered.items()}
    for new, leaf in enumerate(current):
        for name in () if new in renumbered else leaf.names:
            old = by_name.get(_usual(name))
            if old is not None and not (renumbered and _IN_RESULT.match(name)):
                paths.setdefault((old, new), name)
    missing = _steps(recorded, {old for old, _ in paths})
    added = _steps(current, {new for _, new in paths})
    # What has moved keeps the end of its path. The longest common ends go first.
    for depth in range(max(map(len, missing.values()), default=0), -1, -1):
        olds, news = _by_ending(recorded, missing, depth), _by_ending(current, added, depth)
        for ending, group in news.items():
            if len(group) == len(olds.get(ending, ())):
                for old, new in zip(olds[ending], group, strict=True):
                    paths[old, new] = current[new].names[0]
                    del missing[old], added[new]
    for old, new in _repeated_in_result(recorded, current, list(added)):
        paths[old, new] = current[new].names[0]
        del added[new]
    matches = [
        Match(path, recorded[old], current[new], old, new) for (old, new), path in paths.items()
    ]
    return matches, list(missing), list(added)


def _renumbered_results(recorded: tuple[Leaf, ...], current: tuple[Leaf, ...]) -> dict[int, int]:
    """Results keep their order where an argument has left the tuple, or sown state has joined it.

    Gives the recorded position for each current one, or nothing if the paths are as they were.
    """
    olds, news = (
        [at for at, leaf in enumerate(leaves) if all(map(_IN_RESULT.match, leaf.names))]
        for leaves in (recorded, current)
    )
    pairs = [(recorded[old], current[new]) for old, new in zip(olds, news, strict=False)]
    is_renumbered = (
        len(olds) <= len(news)
        and not {recorded[at].names for at in olds} <= {current[at].names for at in news}
        and all(_outline(old) == _outline(new) for old, new in pairs)
    )
    return dict(zip(news, olds, strict=False)) if is_renumbered else {}


def _repeated_in_result(
    recorded: tuple[Leaf, ...], current: tuple[Leaf, ...], added: list[int]
) -> Iterator[tuple[int, int]]:
    """A function may now return state that its argument has too, as it does with what it sows."""
    for new in added:
        name = current[new].names[0]
        if _IN_RESULT.match(name) and (ending := _POSITIONS.sub("", name)):
            olds = [at for at, leaf in enumerate(recorded) if leaf.names[0].endswith(ending)]
            yield from [(olds[0], new)] if len(olds) == 1 else []


def _outline(leaf: Leaf) -> tuple[object, ...]:
    return _POSITIONS.sub("", leaf.names[0]), leaf.shape, leaf.role


def _usual(name: str) -> str:
    return name.replace(".to_nnx__", ".")


def _steps(leaves: tuple[Leaf, ...], paired: set[int]) -> dict[int, tuple[str, ...]]:
    unpaired = ((at, leaf) for at, leaf in enumerate(leaves) if at not in paired)
    return {at: tuple(_STEP.findall(_usual(leaf.names[0]))) for at, leaf in unpaired}


def _by_ending(
    leaves: tuple[Leaf, ...], steps: dict[int, tuple[str, ...]], depth: int
) -> dict[object, list[int]]:
    """Which layers keep a stream has changed between releases, so one is followed only by name."""
    found: dict[object, list[int]] = defaultdict(list)
    for at, path in steps.items():
        leaf = leaves[at]
        is_random = leaf.role is Role.RANDOM
        if len(path) >= depth and (not is_random or depth >= min(len(path) - 1, 3)):
            found[path[len(path) - depth :], leaf.shape, is_random].append(at)
    return found
