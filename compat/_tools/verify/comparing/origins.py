"""How far the results have drifted from which the host may compute an input."""

from collections.abc import Iterable

from compat._tools.verify.comparing.pairs import Pair, share
from compat._tools.verify.recording.events import Role


class Origins:
    """All drifts are measured gaps, relative to the size, and the largest so far."""

    def __init__(self) -> None:
        self._of_alike: dict[object, float] = {}
        """For a copy or an average of weights."""
        self._of_plain = {False: 0.0, True: 0.0}
        """Of all the plain arrays that one call returns, and of its plain scalars."""
        self._sizes: dict[str, float] = {}
        """A loss near zero is no more exact than it was."""
        self.choice = ""
        """The first plain integer that rounding has changed. As an action, it can lead anywhere."""

    def add(self, outputs: Iterable[Pair]) -> None:
        plain: dict[bool, list[Pair]] = {False: [], True: []}
        for pair in outputs:
            leaf = pair.leaf
            if leaf.is_float:
                known = self._of_alike.get(leaf.likeness, 0.0)
                self._of_alike[leaf.likeness] = max(known, pair.relative_gap)
            if leaf.is_float and leaf.role is Role.DATA:
                self._sizes[leaf.path] = max(pair.size, self._sizes.get(leaf.path, 0.0))
                plain[leaf.elements == 1].append(pair)
            elif leaf.role is Role.DATA:
                self.choice = self.choice or leaf.path
        for is_scalar, pairs in plain.items():
            drift = share((pair, pair.gap, self._sizes[pair.leaf.path]) for pair in pairs)
            self._of_plain[is_scalar] = max(self._of_plain[is_scalar], drift)

    def drift(self, pair: Pair) -> float:
        """A loss is read at every step, and must not excuse a batch."""
        leaf = pair.leaf
        if not leaf.is_float:
            return 0.0
        of_plain = max(self._of_plain[False], self._of_plain[leaf.elements == 1])
        return max(of_plain * (leaf.role is Role.DATA), self._of_alike.get(leaf.likeness, 0.0))
