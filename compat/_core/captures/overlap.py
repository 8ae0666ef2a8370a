"""Objects that a function reaches twice: as an argument, and from outside.

It is given copies of its arguments, so what it reads from outside does not show its own writes.
"""

from collections import defaultdict

from compat._core.captures import links
from compat._core.captures.links import Link, Route
from compat._core.captures.watch import Use, Watch
from compat_engine.adapters import flax as flax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.errors import CaptureError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat, Layout
from compat_engine.plan.picking import picker
from compat_engine.prefixes.annotations import is_axis
from compat_engine.prefixes.assignment import Assignment


class StoredReads:
    """The Variables read by functions that the arguments hold. Those would get no gradient."""

    def __init__(self, watch: Watch, layout: Layout) -> None:
        reach = watch.reach
        read = {
            key
            for key, use in watch.used.items()
            if use is Use.WHOLE and isinstance(reach.objects[key], flax_adapter.Variable)
        }
        self._readers: dict[int, str] = {}
        for function in layout.callables if read else ():
            name = getattr(function, "__qualname__", type(function).__name__)
            self._readers |= dict.fromkeys(read & reach.below([id(function)]), name)

    def check(self, flat: Flat) -> None:
        if not self._readers or self._readers.keys().isdisjoint(map(id, flat.objects)):
            return
        index = next(i for i, obj in enumerate(flat.objects) if id(obj) in self._readers)
        raise CaptureError(
            f"The arguments hold the function `{self._readers[id(flat.objects[index])]}`, which "
            f"captures `{flat.layout.name(index)}`. It would miss updates and get no gradient. "
            "Make it a method of the module, or have it take the module as an argument."
        )


class WrittenReads:
    """The state that was read from outside, against the entries that the function writes."""

    def __init__(self, watch: Watch, changes: Changes, prefixes: Assignment | None) -> None:
        reach, self._changes = watch.reach, changes
        nodes = set(reach.nodes)

        def is_read(link: Link) -> bool:
            """Nothing is called for `layer.count`, so there the name has to do."""
            use = watch.used.get(link.owner)
            if link.fetch in (links.METADATA, links.METADATUM, links.NAMES):
                return False
            if link.owner in nodes and use is not Use.WHOLE:
                return link.key in (reach.names.attributes if use else reach.names.of_others)
            return link.fetch.is_content

        within = reach.below(nodes, is_read)
        self._reads: dict[int, dict[object, Route]] = defaultdict(dict)
        for link in reach.links.values():
            if link.owner in within and is_read(link):
                self._reads[link.owner][link.key] = link.route
        targets = changes.destinations.targets.all if self._reads else ()
        # A mapped argument is a slice, which the whole outside is not expected to follow.
        self._targets = [i for i in targets if not (prefixes and is_axis(prefixes.specs[i]))]
        self._pick_targets = picker(self._targets)

    def check(self, flat: Flat) -> None:
        written = self._pick_targets(flat.objects)
        if not written or self._reads.keys().isdisjoint(map(id, written)):
            return
        for index, obj in zip(self._targets, written, strict=True):
            reads = self._reads.get(id(obj), {})
            is_module = flat.layout.entries[index].kind is kinds.MODULE
            for key in reads.keys() & self._changed_keys(index) if is_module else reads:
                raise CaptureError(
                    f"The function writes to its argument `{flat.layout.name(index)}` and also "
                    f"reads it by closure, as `{reads[key]}`, where the write does not show. "
                    "Use the argument in both places."
                )

    def _changed_keys(self, index: int) -> set[object]:
        changes = self._changes
        old, new = changes.before.entries[index], changes.after.entries[index]
        now = dict(zip(new.keys, new.slots, strict=True))
        replaced = {*changes.writes, *changes.destinations.replaced}
        pairs = zip(old.keys, old.slots, strict=True)
        changed = {key for key, slot in pairs if now.get(key) != slot or slot in replaced}
        return changed | now.keys() - set(old.keys)


Overlap = StoredReads | WrittenReads
