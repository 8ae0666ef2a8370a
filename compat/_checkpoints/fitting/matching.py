"""Which stored value belongs to which part of the target, whatever Flax wrote it."""

import itertools
from collections import Counter, defaultdict

from compat._checkpoints.contents import arrays, plain_values
from compat._checkpoints.contents.keys import (
    VALUE,
    Key,
    after,
    show,
    split,
    without_value,
    without_wrappers,
)
from compat._checkpoints.contents.object_tree import ObjectTree, Part, Reached
from compat._checkpoints.contents.sources import Source
from compat._checkpoints.fitting import growing, rng_streams
from compat._checkpoints.fitting.report import Report
from compat_engine.adapters.flax import nnx
from compat_engine.errors import CheckpointError
from compat_engine.objects import kinds


class Matching:
    """Decides from types alone. No array is read."""

    def __init__(self, source: Source, tree: ObjectTree, at: Key, cast: bool) -> None:
        self._source, self._tree, self._at, self._cast = source, tree, at, cast
        self.report = Report()
        self.keys: dict[Part, list[Key]] = defaultdict(list)
        """For a part its stored path, or several if it was not tied when it was saved."""
        self.needs_cast = False
        self._loose: dict[Key, Reached] = {}
        self._dropped_models: list[Key] = []
        values, containers, aliases = (
            {key: rest for key in table if (rest := after(at, key)) is not None}
            for table in (source.values, source.containers, source.aliases)
        )
        if at and not (values or containers or aliases):
            raise CheckpointError(f"The source has nothing at `{'/'.join(at)}`. {self._choices()}")
        taken = self._place_wholes(containers)
        for key, rest in values.items():
            if key not in taken:
                self._place(key, tree.follow(rest))
        self._part_optimizers_in_two()
        self._move_models_out_of_optimizers()
        self._follow_ties()
        found = rng_streams.Streams(tree, source, at, self._loose)
        self.derivations = found.settle(self.keys, self.report)
        filled = {leaf for each in self.derivations for leaf in each.stream.leaves}
        filled.update(inner for part in self.keys if part.entry for inner in part.below())
        for key, rest in aliases.items():
            if (leaf := tree.follow(rest).leaf) and leaf not in self.keys and leaf not in filled:
                self.keys[leaf].append(home := source.aliases[key])
                self.report.copied[show(leaf.key)] = show(home)
                self._loose.pop(home, None)
        old_keys = set(found.old_keys)
        self.report.extra = [show(key) for key in self._loose if key not in old_keys]
        for leaf in tree.leaves:
            if leaf not in filled:
                self._check(leaf)
        if self.report.missing:
            self.report.hint += self._hint(list(values))
        elif any(_is_plain_data(reached.part) for reached in self._loose.values()):
            self.report.hint += (
                "To keep these, give the target the same objects, or `{}` in place of a dict of "
                "plain data.\n"
            )

    def _choices(self) -> str:
        at, keys = split(self._at)[:-1], list(map(split, self._source.values))
        while not (names := {k[len(at)] for k in keys if k[: len(at)] == at != k}) and at:
            at = at[:-1]
        return f"It has: {', '.join(sorted('/'.join((*at, name)) for name in names)[:20])}."

    def _place_wholes(self, containers: dict[Key, Key]) -> set[Key]:
        """Those that replace a part of the target, length and all. Returns the paths in them."""
        taken: set[Key] = set()
        for key in sorted(containers, key=len):
            if key in taken:
                continue
            part, rest, _ = self._tree.follow(containers[key], to_leaf=False)
            if rest or not growing.gives_way(part, self._source.containers[key]):
                continue
            if why := growing.obstacle(self._source, key, part, self._cast):
                self.report.hint += f"`{show(key)}` cannot take what was saved, since {why}.\n"
            else:
                self.keys[part].append(key)
                taken.update(growing.keys_below(self._source, key))
        return taken

    def _place(self, key: Key, reached: Reached) -> None:
        part, is_none = reached.part, self._source.values[key] is None
        if reached.rest or (part.entry and not growing.is_disposable(part)):
            if not is_none:
                self._loose[key] = reached
            elif without_value(split(key))[-1] in ("bias", "scale"):
                self.report.dropped[show(key)] = "it holds None"
        elif not is_none or part.takes_anything:
            self.keys[part].append(key)
            if reached.is_renamed:
                self.report.renamed[show(key)] = show(part.key)

    def _part_optimizers_in_two(self) -> None:
        """The pair `(model, optimizer)` stands where an optimizer that held its model stood."""
        for key, (part, rest, _) in list(self._loose.items()):
            is_optimizers = rest[:1] in (("model",), ("opt_state",), ("step",))
            if is_optimizers and self._tree.follow(("1", "step", VALUE), part).leaf:
                path = ("0", *rest[1:]) if rest[0] == "model" else ("1", *rest)
                del self._loose[key]
                self._place(key, self._tree.follow(path, part)._replace(is_renamed=True))

    def _move_models_out_of_optimizers(self) -> None:
        """On Flax 0.10 an optimizer held its model, which was stored there if that came first."""
        models: dict[Key, list[Key]] = defaultdict(list)
        for key, (part, rest, _) in list(self._loose.items()):
            if (
                rest[:1] == ("model",)
                and isinstance(part.obj, nnx.Optimizer)
                and key[-len(rest) :] == rest
            ):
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
            self.report.renamed["/".join(prefix)] = "/".join(home.key)
            for key in keys:
                self._place(key, self._tree.follow(key[len(prefix) :], home))

    def _follow_ties(self) -> None:
        """An optimizer lists a tied weight under its first path, which a wrapper can change."""
        others = _tied_steps(self._tree) if self._loose else {}
        for key in list(self._loose) if others else ():
            steps = without_wrappers(after(self._at, key) or ())
            for start, stop in itertools.combinations(range(len(steps) + 1), 2):
                for other in others.get(steps[start:stop], ()):
                    reached = self._tree.follow((*steps[:start], *other, *steps[stop:]))
                    if key in self._loose and reached.leaf and reached.leaf not in self.keys:
                        del self._loose[key]
                        self._place(key, reached._replace(is_renamed=True))

    def _homes(self, prefix: Key, keys: list[Key]) -> list[Part]:
        """The modules that have the paths of a stored model's weights. Any of them may be it."""
        weights = [key[len(prefix) :] for key in keys if not rng_streams.is_stream_part(key)]
        return [
            home
            for home in (self._tree.parts if weights else ())
            if home.entry and home.entry.kind.is_node
            if all(self._tree.follow(key, home).leaf for key in weights)
        ]

    def _is_filled(self, home: Part) -> bool:
        return any(part in self.keys for part in home.below())

    def _check(self, leaf: Part) -> None:
        name, wanted = show(leaf.key), leaf.type
        if leaf not in self.keys:
            if leaf.obj is not None and (not wanted or wanted.bytes):
                (self.report.kept if self._cannot_hold(leaf) else self.report.missing).append(name)
            return
        for value in map(self._source.values.get, self.keys[leaf]):
            if isinstance(value, plain_values.Member) and value.like(leaf.obj) is None:
                why = f"the enum member {value.name} in the source. Put one of its enum there"
                self.report.mismatched[name] = why
                del self.keys[leaf]
                return
        if not wanted or leaf.takes_anything:
            return
        arrays.check_placeable(leaf.obj, name)
        for stored in map(self._source.types.get, self.keys[leaf]):
            if not (stored and stored.fits(wanted, self._cast)):
                self.needs_cast |= bool(stored and stored.fits(wanted, cast=True))
                why = f"{stored or 'no array'} in the source, {wanted} in the target"
                self.report.mismatched[name] = why
                self.keys.pop(leaf, None)

    def _cannot_hold(self, leaf: Part) -> bool:
        """No `State` has what JAX and Flax take as static. Layout 1 has no dataclass's fields."""
        holders = list(leaf.way_up())
        is_static = not (leaf.is_data or leaf.type) or any(
            entry.kind is kinds.PYTREE and key not in entry.keys for entry, key in holders
        )
        is_field = any(entry.kind is kinds.RECORD for entry, _ in holders)
        return is_static or (self._source.layout == 1 and (is_field or not leaf.type))

    def _hint(self, below: list[Key]) -> str:
        """A subtree that has a missing array is probably the one that was meant."""
        if self._dropped_models:
            places = " and ".join(f'`at="{"/".join(prefix)}"`' for prefix in self._dropped_models)
            return f"An optimizer's model can be restored by a call of its own, with {places}.\n"
        missing = split((self.report.missing[0],))
        for key in map(without_value, map(split, below if self.report.extra else ())):
            if key[-len(missing) :] == missing and len(key) > len(split(self._at)) + len(missing):
                return f'Did you mean `at="{"/".join(key[: -len(missing)])}"`?\n'
        return ""


def _is_plain_data(part: Part) -> bool:
    return bool(part.holders) and part.is_data and not (part.entry and part.entry.kind.is_node)


def _tied_steps(tree: ObjectTree) -> dict[Key, list[Key]]:
    """For the paths to each shared object, from where they part, those that can stand for each."""
    others: dict[Key, list[Key]] = defaultdict(list)
    for paths in tree.links():
        link, first = map(without_wrappers, paths)
        while link and first and link[0] == first[0]:
            link, first = link[1:], first[1:]
        if link and first:
            others[link].append(first)
            others[first].append(link)
    return others
