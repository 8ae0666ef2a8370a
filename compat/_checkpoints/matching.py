"""Which stored array belongs to which leaf of the target, whatever Flax wrote it."""

from collections import Counter, defaultdict

from compat._checkpoints import arrays, streams
from compat._checkpoints.holdings import Holdings, Key, Reached, show, without_value
from compat._checkpoints.report import Report
from compat._checkpoints.sources import Source
from compat_engine.adapters.flax_adapter import nnx
from compat_engine.errors import CheckpointError


class Matching:
    """Decides from types alone. No array is read."""

    def __init__(self, source: Source, held: Holdings, at: Key) -> None:
        self._held, self._at, self._stored = held, at, source.types
        self.report = Report()
        self.keys: dict[int, list[Key]] = defaultdict(list)
        """For a leaf its stored path, or several if it was not tied when it was saved."""
        self._loose: dict[Key, Reached] = {}
        self._dropped_models: list[Key] = []
        below = [key for key in self._stored if key[: len(at)] == at]
        if at and not below:
            raise CheckpointError(f"The source has nothing at `{'/'.join(at)}`. {self._choices()}")
        for key in below:
            if self._stored[key] is not None:
                self._place(key, held.follow(key[len(at) :], held.root))
            elif without_value(key)[-1] in ("bias", "scale"):
                self.report.dropped[show(key)] = "it holds None"
        self._move_models_out_of_optimizers()
        found = streams.Streams(held, source, at, self._loose)
        self.derivations = found.settle(self.keys, self.report)
        self.report.extra = [show(key) for key in self._loose if key not in found.old_keys]
        self._check_leaves()
        if self.report.missing:
            self.report.hint = self._hint(below)

    def _choices(self) -> str:
        at = self._at[:-1]
        while not (names := {k[len(at)] for k in self._stored if k[: len(at)] == at != k}) and at:
            at = at[:-1]
        return f"It has: {', '.join(sorted('/'.join((*at, name)) for name in names)[:20])}."

    def _place(self, key: Key, reached: Reached) -> None:
        if reached.rest or reached.entry not in self._held.types:
            self._loose[key] = reached
            return
        self.keys[reached.entry].append(key)
        if reached.is_renamed:
            self.report.renamed[show(key)] = show(self._held.keys[reached.entry])

    def _move_models_out_of_optimizers(self) -> None:
        """On Flax 0.10 an optimizer held its model, which was stored there if that came first."""
        held = self._held
        models: dict[Key, list[Key]] = defaultdict(list)
        for key, (entry, rest, _) in list(self._loose.items()):
            if rest[:1] == ("model",) and isinstance(held.objects[entry], nnx.Optimizer):
                models[key[: len(key) - len(rest) + 1]].append(key)
                del self._loose[key]
        homes = {prefix: self._homes(prefix, keys) for prefix, keys in models.items()}
        claims = Counter(home for found in homes.values() for home in found)
        for prefix, keys in models.items():
            if [claims[home] for home in homes[prefix]] != [1] or self._is_filled(homes[prefix][0]):
                name = "/".join(prefix)
                why = f'an optimizer no longer holds its model. `at="{name}"` restores that'
                self.report.dropped[name] = why
                self._dropped_models.append(prefix)
                continue
            (home,) = homes[prefix]
            self.report.renamed["/".join(prefix)] = "/".join(held.keys[home])
            for key in keys:
                self._place(key, held.follow(key[len(prefix) :], home))

    def _homes(self, prefix: Key, keys: list[Key]) -> list[int]:
        """The modules that have the paths of a stored model's weights. Any of them may be it."""
        held = self._held
        weights = [key for key in keys if not streams.is_stream_part(key)]

        def has_place(key: Key, home: int) -> bool:
            leaf, rest, _ = held.follow(key[len(prefix) :], home)
            return not rest and leaf in held.types

        homes = held.layout.nodes if weights else ()
        return [home for home in homes if all(has_place(key, home) for key in weights)]

    def _is_filled(self, home: int) -> bool:
        return any(leaf in self.keys for leaf in self._held.layout.leaves_below(home))

    def _check_leaves(self) -> None:
        derived = {leaf for each in self.derivations for leaf in each.stream.leaves}
        for leaf, wanted in self._held.types.items():
            name = show(self._held.keys[leaf])
            if leaf not in self.keys and leaf not in derived and wanted.bytes:
                self.report.missing.append(name)
            if leaf in self.keys:
                arrays.check_placeable(self._held.objects[leaf], name)
            for stored in filter(None, map(self._stored.get, self.keys.get(leaf, ()))):
                if not stored.fits(wanted):
                    self.report.mismatched[name] = f"{stored} in the source, {wanted} in the target"
                    self.keys.pop(leaf, None)

    def _hint(self, below: list[Key]) -> str:
        """A subtree that has a missing array is probably the one that was meant."""
        if self._dropped_models:
            places = " and ".join(f'`at="{"/".join(prefix)}"`' for prefix in self._dropped_models)
            return f"An optimizer's model can be restored by a call of its own, with {places}.\n"
        missing = tuple(self.report.missing[0].split("/"))
        for key in map(without_value, below if self.report.extra else ()):
            if key[-len(missing) :] == missing and len(key) > len(self._at) + len(missing):
                return f'Did you mean `at="{"/".join(key[: -len(missing)])}"`?\n'
        return ""
