"""Where two layouts part, in the user's names."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Entry, Layout, Place, Slot


class Difference(NamedTuple):
    name: str
    change: str
    is_attribute: bool = False
    """Whether it is a static value that an argument holds."""

    def __str__(self) -> str:
        return f"{self.name}{self.change}"


def differences(
    old: Layout, new: Layout, old_types: Sequence[str] = (), new_types: Sequence[str] = ()
) -> Iterator[Difference]:
    """With a type for each leaf, those are compared too.

    Static values are taken from the layouts' snapshots, since they may have changed in place.
    """
    if old.names != new.names:
        yield Difference("arguments", f" ({', '.join(old.names)}) -> ({', '.join(new.names)})")
        return
    old_statics, new_statics = old.skeleton.statics, new.skeleton.statics
    roots = enumerate(zip(old.roots, new.roots, strict=True))
    stack = [(was, now, Place(-1, at)) for at, (was, now) in roots][::-1]
    old_of, new_of = dict[int, int](), dict[int, int]()
    while stack:
        was, now, place = stack.pop()
        if was < 0 and now < 0:
            if old_statics[~was] != new_statics[~now]:
                name, is_attribute = new.name_at(*place), place.parent >= 0
                yield from _of_values(name, old_statics[~was], new_statics[~now], is_attribute)
            continue
        if was < 0 or now < 0 or old.entries[was].cls is not new.entries[now].cls:
            change = f": {_show(old, was, old_statics)} -> {_show(new, now, new_statics)}"
            yield Difference(new.name_at(*place), change)
        elif was in new_of or now in old_of:
            if new_of.get(was) != now:
                first = new.name(now) if now in old_of else old.name(was)
                verb = "is now" if now in old_of else "is no longer"
                yield Difference(new.name_at(*place), f" {verb} the same object as {first}")
        elif new.entries[now].kind is not kinds.LEAF:
            new_of[was], old_of[now] = now, was
            before, after = old.entries[was], new.entries[now]
            yield from _of_entries(new, now, before, _tag(old, was), _tag(new, now))
            slots = dict(zip(before.keys, before.slots, strict=True))
            children = enumerate(zip(after.keys, after.slots, strict=True))
            stack += [(slots[k], s, Place(now, at)) for at, (k, s) in children if k in slots][::-1]
        elif new_types:
            types = old_types[old.leaf_numbers[was]], new_types[new.leaf_numbers[now]]
            if types[0] != types[1]:
                yield Difference(new.name(now), f": {types[0]} -> {types[1]}")


def _tag(layout: Layout, index: int) -> Hashable:
    entry = layout.skeleton.entries[index]
    return entry.tag if entry else None


def _show(layout: Layout, slot: Slot, snapshots: Sequence[Hashable]) -> str:
    if slot < 0:
        return statics.show(snapshots[~slot])
    entry = layout.entries[slot]
    return "an array" if entry.kind is kinds.LEAF else f"a {entry.cls.__name__}"


def _of_values(name: str, old: object, new: object, is_attribute: bool) -> Iterator[Difference]:
    was, now = statics.fields(old), statics.fields(new)
    if was is not None and now is not None and was != now:
        yield from _of_fields(name, was, now)
    elif (shown := statics.show(old)) != statics.show(new):
        yield Difference(name, f" {shown} -> {statics.show(new)}", is_attribute)
    else:
        yield Difference(name, f" has changed, or is another object ({shown})", is_attribute)


def _of_fields(name: str, old: dict[str, object], new: dict[str, object]) -> Iterator[Difference]:
    for step in old | new:
        if step not in old or step not in new:
            yield Difference(name + step, " was added" if step in new else " was removed")
        elif old[step] != new[step]:
            yield from _of_values(name + step, old[step], new[step], is_attribute=True)


def _of_entries(
    layout: Layout, index: int, old: Entry, old_tag: Any, new_tag: Any
) -> Iterator[Difference]:
    new = layout.entries[index]
    if old.keys != new.keys:
        steps = (dict.fromkeys(layout.step(index, key) for key in e.keys) for e in (old, new))
        yield from _of_fields(layout.name(index), *steps)
    elif old.visible_order() != new.visible_order():
        yield Difference(layout.name(index), " has its keys in another order")
    elif old_tag != new_tag and new.kind in kinds.VARIABLES:
        items = ({f".{key}": value for key, value in sorted(tag)} for tag in (old_tag, new_tag))
        yield from _of_fields(layout.name(index), *items)
    elif old_tag != new_tag and new.kind is kinds.MODULE:
        yield Difference(layout.name(index), " marks other attributes as data")
    elif old_tag != new_tag:
        yield from _of_values(f"the static part of {layout.name(index)}", old_tag, new_tag, True)


def first_difference(old: Layout, new: Layout) -> str:
    """For a message."""
    return str(next(differences(old, new), "they are other objects"))
