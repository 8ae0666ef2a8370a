"""Parts of a target that take what was saved as a whole: a list that grew, or a None."""

from collections.abc import Iterator
from typing import NamedTuple

from compat._checkpoints.contents import plain_values
from compat._checkpoints.contents.keys import Key, show
from compat._checkpoints.contents.object_tree import Part, is_numbered
from compat._checkpoints.contents.sources import Source
from compat_engine.adapters import jax_adapter
from compat_engine.objects import kinds


class _Outline(NamedTuple):
    kind: kinds.Kind
    aux: object
    names: tuple[object, ...]


def _outline(container: object) -> _Outline:
    kind = kinds.kind_of(container)
    assert kind
    aux, names, _ = kind.split(container)
    return _Outline(kind, aux, names)


def _is_weight(part: Part) -> bool:
    return bool(part.type and part.type.shape and part.type.bytes)


def _is_plain(part: Part) -> bool:
    """It has no object whose identity or class would be lost if it were made anew."""
    return is_numbered(part.obj) and all(
        inner.is_data
        and not jax_adapter.is_ref(inner.obj)
        and (not inner.entry or inner.entry.cls in plain_values.CONTAINERS)
        for inner in part.below()
    )


def is_disposable(part: Part) -> bool:
    return _is_plain(part) and not any(map(_is_weight, part.below()))


def gives_way(part: Part, container: object) -> bool:
    """With the same keys, its items are filled one by one."""
    if not part.entry:
        return part.is_data and part.takes_anything
    if list(map(str, _outline(container).names)) == list(map(str, part.entry.order)):
        return False
    return (is_numbered(container) or not part.children) and _is_plain(part)


def keys_below(source: Source, key: Key) -> Iterator[Key]:
    yield key
    for name in _outline(source.containers[key]).names if key in source.containers else ():
        yield from keys_below(source, (*key, str(name)))


def obstacle(source: Source, key: Key, part: Part, cast: bool) -> str | None:
    for inner in keys_below(source, key):
        is_stored = inner in source.values or inner in source.containers
        if not is_stored or isinstance(source.values.get(inner), plain_values.Member):
            return (
                f"`{show(inner)}` was renamed, or is of a class that only your code can make. "
                "Give the target the same items"
            )
    if (room := getattr(part.obj, "maxlen", None)) is not None and room < len(
        source.containers[key]
    ):
        return f"it has room for only {room} items"
    for leaf in filter(_is_weight, part.below()):
        stored = source.types.get((*key, *leaf.key[len(part.key) :]))
        if not (stored and leaf.type and stored.fits(leaf.type, cast)):
            return f"`{show(leaf.key)}` would be lost. Pass an empty container in its place"
    return None


def requests(source: Source, part: Part, key: Key) -> Iterator[tuple[Key, object]]:
    """What to read for the part. A weight takes the form and the place of the one it replaces."""
    likes = {
        leaf.key[len(part.key) :]: leaf for leaf in part.below() if leaf is part or _is_weight(leaf)
    }
    for inner in keys_below(source, key):
        if inner not in source.containers:
            stored, leaf = source.types[inner], likes.get(inner[len(key) :])
            fits = stored and leaf and leaf.type and stored.fits(leaf.type, cast=True)
            yield inner, leaf.obj if leaf and fits else None


def build(source: Source, key: Key, values: Iterator[object]) -> object:
    """`values` are the answers to `requests`."""
    if key not in source.containers:
        return next(values)
    kind, aux, names = _outline(container := source.containers[key])
    items = [build(source, (*key, str(name)), values) for name in names]
    return kind.build(type(container), aux, names, items)
