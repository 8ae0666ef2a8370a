"""Published weights: a `.safetensors` file, or a set of them with its index."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from compat._checkpoints.contents.arrays import ArrayType, Form, fits_on_device
from compat._checkpoints.contents.keys import split
from compat._checkpoints.contents.sources import InFile, Source
from compat_engine.errors import CheckpointError

_FILE, _INDEX = ".safetensors", ".safetensors.index.json"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def find(location: str | os.PathLike[str]) -> Path | None:
    """Links are not followed: in a model hub's cache, they lead to files with no names."""
    path = Path(os.path.expanduser(location))
    if not os.path.isdir(path):
        return path if path.name.endswith((_FILE, _INDEX)) else None
    if os.path.exists(path / "_METADATA"):
        return None
    found = sorted(path.glob(f"*{_INDEX}")) or sorted(path.glob(f"*{_FILE}"))
    if found[1:]:
        names = ", ".join(file.name for file in found[:12])
        raise CheckpointError(f"{path} has several sets of weights. Pass one of them: {names}.")
    return found[0] if found else None


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise CheckpointError(
            f"{path} cannot be read: it may be absent, damaged or incomplete. {error!r}"
        ) from error


def _open(file: Path) -> Any:
    with _explained(file):  # a mapped file would count as a second copy in memory
        return safetensors.safe_open(file, "numpy", backend="pread")


def source_of(path: Path) -> Source:
    if path.name.endswith(_INDEX):
        with _explained(path):
            index = json.loads(path.read_bytes())["weight_map"]
            files = {name: path.parent / file for name, file in index.items()}
        opened = {file: _open(file) for file in set(files.values())}
    else:
        opened = {path: _open(path)}
        files = dict.fromkeys(opened[path].keys(), path)

    def load(likes: Mapping[InFile, object]) -> Iterator[tuple[InFile, object]]:
        for array in likes:
            with _explained(file := files[array.name]):
                data = opened[file].get_tensor(array.name)
            yield array, data

    source = Source(load=load)
    for name, file in files.items():
        with _explained(file):
            described = opened[file].get_slice(name)
        if (code := described.get_dtype()) not in _DTYPES:
            raise CheckpointError(
                f"`{name}` in {file} is {code}, which safetensors gives only to PyTorch."
            )
        dtype = np.dtype(_DTYPES[code])
        form = Form.JAX if fits_on_device(dtype) else Form.NUMPY
        stored = ArrayType(tuple(described.get_shape()), dtype, form)
        source.add(InFile(stored, name), split((name,)))
    return source
