"""A checksum for each stretch of a file that holds a part of an array.

They are taken from the files and not from the arrays, so they cost a training loop no time, and
hold for any sharding. TensorStore's index tells where the arrays lie. It has checksums of its own,
which also cover the small arrays that it keeps inline.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import tensorstore
import xxhash
from etils import epath

from compat_engine.errors import CheckpointError
from compat_engine.objects.layout import listing

FOLDER = "_checksums"
_BLOCK = 2**18
"""It stays in the processor's cache between the read and the hash."""


class _Stretch(NamedTuple):
    file: str
    start: int
    length: int


def of_bytes(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _sums(folder: epath.Path, stretches: Sequence[_Stretch]) -> list[str]:
    def of_stretch(stretch: _Stretch) -> str:
        found = xxhash.xxh3_64()
        with (folder / stretch.file).open("rb") as stream:
            stream.seek(stretch.start)
            for done in range(0, stretch.length, _BLOCK):
                found.update(stream.read(min(_BLOCK, stretch.length - done)))
        return found.hexdigest()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(of_stretch, stretches))


def _index(folder: epath.Path) -> dict[str, list[_Stretch]]:
    """For each array in an OCDBT store, where its chunks are."""
    found: dict[str, list[_Stretch]] = defaultdict(list)
    if not (folder / "manifest.ocdbt").exists():
        return found
    path = f"{folder}/"
    spec = path if path.startswith("gs://") else {"driver": "file", "path": path}
    files = tensorstore.KvStore.open(spec).result()

    def entries(node: dict[str, Any], prefix: bytes) -> Iterator[tuple[bytes, str | None]]:
        for entry in tensorstore.ocdbt.dump(files, node["location"]).result()["entries"]:
            if "location" in entry:
                yield from entries(entry, prefix + entry["subtree_common_prefix"])
            else:
                yield prefix + entry["key"], entry.get("indirect_value")

    root = tensorstore.ocdbt.dump(files).result()["versions"][-1]["root"]
    for chunk, location in entries(root, b"") if "location" in root else ():
        stretches = found[chunk.decode().rpartition("/")[0]]
        if location:
            _, base, file, start, length = location.split(":")
            stretches.append(_Stretch(base + file, int(start), int(length)))
    return found


def _recorded(folder: epath.Path, writers: int) -> Iterator[tuple[str, _Stretch, str]]:
    for index in range(writers):
        for name, *stretch, checksum in json.loads((folder / FOLDER / f"{index}.json").read_text()):
            yield name, _Stretch(*stretch), checksum


def record(folder: epath.Path) -> None:
    """Each process lists what it wrote, once it has."""
    own = f"ocdbt.process_{jax.process_index()}"
    names, stretches = [], []
    for name, found in _index(folder / own).items():
        names += [name] * len(found)
        stretches += [stretch._replace(file=f"{own}/{stretch.file}") for stretch in found]
    rows = zip(names, stretches, _sums(folder, stretches), strict=True)
    (folder / FOLDER).mkdir(exist_ok=True)
    text = json.dumps([[name, *stretch, checksum] for name, stretch, checksum in rows])
    (folder / FOLDER / f"{jax.process_index()}.json").write_text(text)


def require_complete(folder: epath.Path, names: Iterable[str]) -> None:
    """Before the commit, since Orbax can lose arrays with no error when it joins the indexes."""
    index = _index(folder)
    checked = {stretch for _, stretch, _ in _recorded(folder, jax.process_count())}
    if lost := [name for name in names if name not in index or not checked.issuperset(index[name])]:
        raise CheckpointError(f"Orbax could not store these arrays:{listing(lost)}")


def damaged(folder: epath.Path, names: Collection[str], writers: int) -> list[str]:
    """Which of these arrays differ from what was written. Each process checks its share."""
    rows = [row for row in _recorded(folder, writers) if row[0] in names]
    rows = rows[jax.process_index() :: jax.process_count()]
    sums = _sums(folder, [stretch for _, stretch, _ in rows])
    return sorted({name for (name, _, then), now in zip(rows, sums, strict=True) if now != then})
