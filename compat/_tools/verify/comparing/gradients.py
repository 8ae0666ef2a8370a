"""What the gradients say about the weights, from a call's result or an optimizer's moments.

Some weights, such as a bias before a norm, have a gradient that is nothing but rounding. Adam
scales that up to a full step, so two correct runs move them differently.
"""

import functools
import math
import re
from collections import defaultdict

from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.recording.events import Role
from compat._tools.verify.recording.fingerprint import FAINT, length

_MOMENT = re.compile(r"(.*?(?:opt_state.*?|\])\.(mu|nu|trace|v|v_row|v_col))((?:[.\[].*)?)")
_SQUARED = ("nu", "v", "v_row", "v_col")


@functools.lru_cache(maxsize=1 << 16)
def is_moment(path: str) -> bool:
    return "opt_state" in path or _MOMENT.fullmatch(path) is not None


@functools.lru_cache(maxsize=1 << 16)
def _endings(path: str) -> list[str]:
    return [path[found.start() :] for found in re.finditer(r"[.\[]|$", path)]


def find_returned(inputs: list[Pair], outputs: list[Pair], *, is_grad: bool) -> set[str]:
    """The paths of the gradients in a result. `is_grad` says that the transform is for those.

    Under another, they are a part that is laid out as an argument is, and is nowhere near it.
    """
    results = [pair for pair in outputs if pair.is_float and pair.path.startswith("result")]
    if is_grad:
        return {pair.path for pair in results} - {"result[0]"}
    given = {p.likeness: p for p in inputs if p.parts[1] and not is_moment(p.path)}
    parts: dict[str, list[tuple[Pair, Pair]]] = defaultdict(list)
    for pair in results:
        if (weight := given.get(pair.likeness)) and pair.role is not Role.STATE:
            parts[pair.parts[0]].append((pair, weight))
    found: set[str] = set()
    for part in parts.values():
        distance = sum(length(pair.old.sketch - weight.old.sketch) for pair, weight in part)
        if len(part) > 1 and distance > 0.6 * sum(length(w.old.sketch) for _, w in part):
            found.update(pair.path for pair, _ in part)
    return found


class Gradients:
    def __init__(self) -> None:
        self._shares: dict[str, float] = {}
        """By the end of a weight's path: how many of its elements have only rounding for one."""
        self.error = math.inf
        """The largest relative difference among the latest gradients, once any were seen."""
        self.are_applied = False
        """Whether those were an optimizer's, which has then changed the weights too."""

    def learn(self, outputs: list[Pair], returned: set[str]) -> None:
        groups: dict[tuple[str, str], list[tuple[str, Pair]]] = defaultdict(list)
        for pair in outputs:
            if pair.path in returned:
                if pair.parts[1]:
                    groups[pair.parts[0], ""].append((pair.parts[1], pair))
            elif pair.is_float and (match := _MOMENT.fullmatch(pair.path)):
                groups[match[1], match[2]].append((match[3], pair))
        errors = []
        for (_, moment), members in groups.items():
            is_squared = moment in _SQUARED
            threshold = max(pair.size for _, pair in members) * FAINT ** (1 + is_squared)
            for ending, pair in members:
                share = 0.0 if is_squared else pair.old.faint_share
                if 0 < pair.size < threshold:
                    share = 1.0
                else:
                    errors.append(pair.relative_error)
                self._shares[ending] = max(share, self._shares.get(ending, 0))
        if errors:
            self.error, self.are_applied = max(errors), any(moment for _, moment in groups)

    def is_noise(self, path: str) -> bool:
        return self.leeway(path) > 0.1

    def leeway(self, path: str) -> float:
        """The part of its step by which a weight may be off."""
        shares = (self._shares[ending] for ending in _endings(path) if ending in self._shares)
        return 4 * math.sqrt(max(shares, default=0))
