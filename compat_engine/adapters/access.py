"""Telling whoever watches a trace about the reads and writes that pass by Flax's methods."""

import threading
from collections.abc import Iterable
from typing import Protocol


class Listener(Protocol):
    def reading(self, objects: Iterable[object]) -> None: ...
    def writing(self, objects: Iterable[object]) -> None: ...


class _Thread(threading.local):
    listener: Listener | None = None


thread = _Thread()


def note_read(objects: Iterable[object]) -> None:
    if listener := thread.listener:
        listener.reading(objects)
