"""Pair the leaves of two runs by path, across the changes of layout between Flax releases."""

import re
from collections import defaultdict
from typing import NamedTuple

from compat._tools.verify.recording.events import Leaf, Role

_PARAMETER = re.compile(r"^(?!result\b)\w+(\.model\b)?(?=[.\[])")


class Matching(NamedTuple):
    pairs: list[tuple[str, Leaf, Leaf]]
    """A path, and its leaf as recorded and now."""
    missing: list[Leaf]
    added: list[Leaf]
    random: list[Leaf]
    """Unmatched too. Which layers keep a stream, and where, has changed; if it matters, the outputs
    differ."""


def match(recorded: tuple[Leaf, ...], current: tuple[Leaf, ...]) -> Matching:
    by_name = {_usual(name): leaf for leaf in recorded for name in leaf.names}
    paths: dict[tuple[Leaf, Leaf], str] = {}
    for leaf in current:
        for name in leaf.names:
            if other := by_name.get(_usual(name)):
                paths.setdefault((other, leaf), name)
    paired_old, paired_new = {old for old, _ in paths}, {new for _, new in paths}
    missing = [leaf for leaf in recorded if leaf not in paired_old]
    added = [leaf for leaf in current if leaf not in paired_new]
    # A parameter was renamed, or the model that the optimizer held has become one.
    olds, news = _by_rest(missing), _by_rest(added)
    for rest in olds.keys() & news.keys():
        if len(olds[rest]) == len(news[rest]) == 1:
            (old,), (new,) = olds[rest], news[rest]
            paths[old, new] = new.names[0]
            missing.remove(old)
            added.remove(new)
    return Matching(
        [(name, old, new) for (old, new), name in paths.items()],
        [leaf for leaf in missing if leaf.role is not Role.RANDOM],
        [leaf for leaf in added if leaf.role is not Role.RANDOM],
        [leaf for leaf in (*missing, *added) if leaf.role is Role.RANDOM],
    )


def _usual(name: str) -> str:
    return name.replace(".to_nnx__", ".")


def _by_rest(leaves: list[Leaf]) -> dict[str, list[Leaf]]:
    found = defaultdict(list)
    for leaf in leaves:
        found[_PARAMETER.sub("", _usual(leaf.names[0]))].append(leaf)
    return found
