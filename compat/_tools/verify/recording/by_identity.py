"""Notes on arrays, which cannot be hashed, that last as long as the array."""

import weakref
from collections.abc import Iterable
from typing import Generic, TypeVar

Note = TypeVar("Note")


class _Reference(weakref.ref[object]):
    __slots__ = ("key",)
    key: int


class ByIdentity(Generic[Note]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[_Reference, Note]] = {}
        pop = self._entries.pop
        self._forget = lambda reference: pop(reference.key, None)

    def get(self, owner: object) -> Note | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def get_all(self, owners: Iterable[object]) -> list[Note | None]:
        return [entry[1] if entry else None for entry in map(self._entries.get, map(id, owners))]

    def put(self, owner: object, note: Note) -> None:
        reference = _Reference(owner, self._forget)
        reference.key = id(owner)
        self._entries[reference.key] = reference, note

    def drop(self, owner: object) -> None:
        self._entries.pop(id(owner), None)
