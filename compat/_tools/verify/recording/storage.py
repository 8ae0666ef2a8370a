"""The file that `record` writes and `verify` reads. This module imports no JAX.

After the line `nnx-compat recording VERSION` come frames: a length, the CRC-32 of the length and
that of the contents, as three little-endian uint32, and then one MessagePack message. The file is
only appended to, so a crash can damage nothing but the last frame.
"""

import dataclasses
import glob
import itertools
import operator
import re
import struct
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from compat._tools.atomic import require_writable
from compat._tools.errors import ToolError
from compat._tools.verify.recording.events import (
    Environment,
    Event,
    Kind,
    Leaf,
    Process,
    Reading,
    Subject,
)

VERSION = 2
"""Version 1 has no origin in a subject, and no calls of `jax.lax.scan`."""
_TITLE = b"nnx-compat recording "
_FRAME = struct.Struct("<III")
_OFFSET = operator.attrgetter("offset")

_Column = list[tuple[int, bytes | None]]
"""A leaf's number and its fingerprint. None is the same as this subject last had for that leaf."""


class Header(msgspec.Struct):
    command: list[str]
    processes: int


class _Entry(msgspec.Struct, tag=1, array_like=True):
    subject: Subject
    number: int
    place: str
    transform: str
    new_leaves: list[Leaf]
    """They take the next numbers, which count through the whole file."""
    inputs: _Column
    outputs: _Column
    environment: Environment | None
    """None if it is as in the entry before."""


class _Start(msgspec.Struct, tag=0, array_like=True):
    header: Header


class _End(msgspec.Struct, tag=2, array_like=True):
    is_stopped: bool
    """By `--calls`. A file without an end is that of a run that failed."""


_DECODER: msgspec.msgpack.Decoder[_Start | _Entry | _End] = msgspec.msgpack.Decoder(
    _Start | _Entry | _End
)


def path_for(path: Path, process: Process) -> Path:
    return path if process.total == 1 else path.with_name(f"{path.name}.{process.number}")


def paths_of_processes(path: Path) -> list[Path]:
    found = path.parent.glob(f"{glob.escape(path.name)}.*")
    return sorted(other for other in found if other.suffix[1:].isdecimal())


def is_recording(file: BinaryIO) -> bool:
    return _TITLE.startswith(file.read(len(_TITLE)))


class Writer:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.size = path, 0
        self._numbers: dict[Leaf, int] = {}
        self._last: dict[Subject, dict[int, bytes]] = defaultdict(dict)
        self._environment: Environment | None = None
        require_writable(path, "recording", is_recording)
        self._append(b"%s%d\n" % (_TITLE, VERSION) + _framed(_Start(header)), "wb")

    def add(self, event: Event) -> None:
        new: list[Leaf] = []
        # Modules are read in any order, so each stands alone.
        last = self._last[event.subject] if event.subject.kind is Kind.CALL else {}
        inputs = self._column(event.inputs, last, new)
        outputs = self._column(event.outputs, last, new)
        environment = None if event.environment == self._environment else event.environment
        self._environment = event.environment
        self._append(_framed(_Entry(*event[:4], new, inputs, outputs, environment)))

    def finish(self, *, is_stopped: bool) -> None:
        self._append(_framed(_End(is_stopped)))

    def _column(self, reading: Reading, last: dict[int, bytes], new: list[Leaf]) -> _Column:
        try:
            numbers = list(map(self._numbers.__getitem__, reading.leaves))
        except KeyError:
            for leaf in itertools.filterfalse(self._numbers.__contains__, reading.leaves):
                self._numbers[leaf] = len(self._numbers)
                new.append(leaf)
            return self._column(reading, last, new)
        pairs = list(zip(numbers, reading.fingerprints, strict=True))
        column = [(at, None if last.get(at) == packed else packed) for at, packed in pairs]
        last.update(pairs)
        return column

    def _append(self, content: bytes, mode: str = "ab") -> None:
        """No descriptor stays open for the program to close, nor a buffer for a fork to flush."""
        try:
            with open(self.path, mode) as file:
                self.size += file.write(content)
        except OSError as error:
            raise ToolError(f"{self.path}: cannot write the recording: {error.strerror}") from error


def _framed(message: _Start | _Entry | _End) -> bytes:
    content = msgspec.msgpack.encode(message)
    length = len(content)
    return _FRAME.pack(length, _checksum(length), zlib.crc32(content)) + content


def _checksum(length: int) -> int:
    """So that a damaged length is not taken for a file that was cut off."""
    return zlib.crc32(length.to_bytes(4, "little"))


@dataclasses.dataclass(frozen=True, slots=True)
class Stored:
    """An event that is not read yet."""

    subject: Subject
    number: int
    place: str
    position: int
    """How many calls came before it."""
    offset: int
    environment: Environment


class Baseline:
    """A recording, checked whole. It keeps an index in memory, and no fingerprints."""

    def __init__(self, path: Path) -> None:
        self.path, self.calls = path, 0
        self.is_whole = self.is_stopped = False
        self._leaves: list[Leaf] = []
        self._calls: dict[str, dict[str, deque[Stored]]] = defaultdict(dict)
        """By name and origin."""
        self._modules: dict[tuple[Subject, int], Stored] = {}
        self._unused: dict[int, Event] = {}
        """Read and not taken, as for a call that raised."""
        self._last: dict[Subject, dict[int, bytes]] = defaultdict(dict)
        try:
            with path.open("rb") as file:
                self._check_title(file.readline(64))
                self._index(file)
        except OSError as error:
            raise ToolError(f"{path}: cannot read the recording: {error.strerror}") from error

    def _check_title(self, line: bytes) -> None:
        if not (match := re.fullmatch(_TITLE + rb"(\d+)\n", line)):
            raise ToolError(f"{self.path}: not a recording from `compat record`")
        self.version = int(match[1])
        if not 1 <= self.version <= VERSION:
            raise ToolError(
                f"{self.path}: its version is {self.version} and this release reads up to "
                f"{VERSION}; upgrade nnx-compat, or record again"
            )

    def _index(self, file: BinaryIO) -> None:
        environment: Environment = {}
        for offset, message in self._messages(file):
            if isinstance(message, _Start):
                self.header = message.header
            elif isinstance(message, _End):
                self.is_whole, self.is_stopped = True, message.is_stopped
            else:
                self._leaves += message.new_leaves
                subject, number = message.subject, message.number
                environment = message.environment or environment
                stored = Stored(subject, number, message.place, self.calls, offset, environment)
                if subject.kind is Kind.CALL:
                    self._calls[subject.name].setdefault(subject.origin, deque()).append(stored)
                    self.calls += 1
                else:
                    self._modules[subject, number] = stored
        self.environment = environment
        """As it was last."""
        if not (self.calls or self._modules):
            raise ToolError(f"{self.path}: the recording ends before its first call")

    def _messages(self, file: BinaryIO) -> Iterator[tuple[int, _Start | _Entry | _End]]:
        while True:
            offset, frame = file.tell(), file.read(_FRAME.size)
            if len(frame) < _FRAME.size:
                return
            length, of_length, of_content = _FRAME.unpack(frame)
            damaged = ToolError(f"{self.path}: the recording is damaged at byte {offset}")
            if of_length != _checksum(length):
                raise damaged
            if len(content := file.read(length)) < length:
                return
            if of_content != zlib.crc32(content):
                raise damaged
            try:
                yield offset, _DECODER.decode(content)
            except msgspec.DecodeError as error:
                raise damaged from error

    def next_for(self, subject: Subject, number: int = 0) -> Stored | None:
        """The counterpart of a module, or of a function's next call."""
        if subject.kind is not Kind.CALL:
            return self._modules.get((subject, number))
        namesakes = self._calls.get(subject.name, {})
        queues = [namesakes[subject.origin]] if subject.origin in namesakes else namesakes.values()
        return min((queue[0] for queue in queues if queue), key=_OFFSET, default=None)

    def next_call(self) -> Stored | None:
        return min(self._next_calls(), key=_OFFSET, default=None)

    def take(self, stored: Stored) -> None:
        self._unused.pop(stored.offset, None)
        if (subject := stored.subject).kind is Kind.CALL:
            self._calls[subject.name][subject.origin].popleft()
        else:
            del self._modules[subject, stored.number]

    def left(self) -> list[Stored]:
        """What has not been taken: the modules, and each function's next call."""
        return sorted([*self._next_calls(), *self._modules.values()], key=_OFFSET)

    def _next_calls(self) -> Iterator[Stored]:
        queues = (queue for namesakes in self._calls.values() for queue in namesakes.values())
        return (queue[0] for queue in queues if queue)

    def read(self, stored: Stored) -> Event:
        """The calls of one function must be read in order."""
        if event := self._unused.get(stored.offset):
            return event
        try:
            with self.path.open("rb") as file:
                file.seek(stored.offset)
                entry = next(self._messages(file), (0, None))[1]
        except OSError as error:
            raise ToolError(f"{self.path}: cannot read the recording: {error.strerror}") from error
        if not isinstance(entry, _Entry) or entry.subject != stored.subject:
            raise ToolError(f"{self.path}: the recording changed while it was being read")
        last = self._last[entry.subject] if entry.subject.kind is Kind.CALL else {}
        inputs, outputs = self._reading(entry.inputs, last), self._reading(entry.outputs, last)
        place, transform = entry.place, entry.transform
        self._unused[stored.offset] = event = Event(
            entry.subject, entry.number, place, transform, inputs, outputs, stored.environment
        )
        return event

    def _reading(self, column: _Column, last: dict[int, bytes]) -> Reading:
        last.update((number, packed) for number, packed in column if packed is not None)
        numbers = [number for number, _ in column]
        leaves = tuple(map(self._leaves.__getitem__, numbers))
        return Reading(leaves, list(map(last.__getitem__, numbers)))
