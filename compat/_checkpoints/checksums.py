"""A checksum for each stored chunk of each array.

They are taken from the files and not from the arrays, so they cost a training loop no time, and
hold for any sharding. Each process lists the chunks that it wrote.
"""

import json
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import tensorstore
import xxhash
from etils import epath

from compat_engine.errors import CheckpointError
from compat_engine.objects.layout import listing

FOLDER = "_checksums"


def of_bytes(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _open(folder: epath.Path) -> Any:
    path = f"{folder}/"
    base = path if path.startswith("gs://") else {"driver": "file", "path": path}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()


def _chunks(store: Any) -> list[str]:
    return [chunk.decode() for chunk in store.list().result()]


def _array_of(chunk: str) -> str:
    return chunk.rpartition("/")[0]


def _sums(store: Any, chunks: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # each holds one chunk
        sums = pool.map(lambda chunk: of_bytes(store.read(chunk).result().value), chunks)
        return dict(zip(chunks, sums, strict=True))


def _recorded(folder: epath.Path, processes: int) -> dict[str, str]:
    files = (folder / FOLDER / f"{index}.json" for index in range(processes))
    return {chunk: sum for file in files for chunk, sum in json.loads(file.read_bytes()).items()}


def record(folder: epath.Path) -> None:
    """Once this process has written its arrays."""
    index = jax.process_index()
    store = _open(folder / f"ocdbt.process_{index}")
    (folder / FOLDER).mkdir(exist_ok=True)
    (folder / FOLDER / f"{index}.json").write_text(json.dumps(_sums(store, _chunks(store))))


def require_complete(folder: epath.Path, names: Iterable[str]) -> None:
    """Before the commit. Orbax can lose the arrays with no error, as under an odd path."""
    found = _chunks(_open(folder))
    lost = {_array_of(chunk) for chunk in _recorded(folder, jax.process_count()).keys() - found}
    if lost := lost | set(names).difference(map(_array_of, found)):
        raise CheckpointError(f"Orbax could not store these arrays:{listing(sorted(lost))}")


def damaged(folder: epath.Path, names: Collection[str], writers: int) -> list[str]:
    """Which of these arrays differ from what was written. Each process checks its share."""
    recorded = _recorded(folder, writers)
    chunks = [chunk for chunk in recorded if _array_of(chunk) in names]
    sums = _sums(_open(folder), chunks[jax.process_index() :: jax.process_count()])
    differing = {_array_of(chunk) for chunk, sum in sums.items() if sum != recorded[chunk]}
    return sorted(differing | set(names).difference(map(_array_of, chunks)))
