"""Orbax directories, through its public API."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from compat._checkpoints import arrays, checksums, directories, manifest, processes
from compat._checkpoints.arrays import ArrayType, Form
from compat._checkpoints.keys import Key, show
from compat._checkpoints.sources import InFile, Source
from compat._graph import flax_graphs
from compat_engine.errors import CheckpointError
from compat_engine.objects.layout import listing

_PARTS = 32
"""About one part in so many is on its way at a time, since it is in memory thrice for a moment."""
_SMALLEST_PART = 2**22
_HAS_PARTIAL_RESTORE = "partial_restore" in (
    f.name for f in dataclasses.fields(ocp.args.PyTreeRestore)
)
_is_committed = getattr(ocp.step, "is_path_finalized", None) or ocp.step.is_checkpoint_finalized


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, and `Exception` itself
        cause = str(error.__cause__ or error).partition(" [source locations")[0][:400]
        raise CheckpointError(f"{problem} The cause: {cause}") from error


def _registry() -> Any:
    handlers = ocp.type_handlers
    return handlers.create_type_handler_registry(
        *((number, handlers.ScalarHandler()) for number in (int, float, complex)),
        (str, handlers.StringHandler()),
        (np.ndarray, handlers.NumpyHandler()),
        # Sharing the work between replicas fails on some pairs of Orbax and JAX.
        (jax.Array, handlers.ArrayHandler(use_replica_parallel=False)),
    )


@dataclasses.dataclass
class _ThenChecksums:
    """A future, as Orbax waits for them before it commits."""

    writes: Sequence[Any]
    folder: epath.Path

    def result(self, timeout: float | None = None) -> None:
        for write in self.writes:
            write.result()
        checksums.record(self.folder)


class _Writer(ocp.BasePyTreeCheckpointHandler):  # type: ignore[misc]
    async def async_save(self, directory: epath.Path, args: Any) -> list[_ThenChecksums]:
        self._names = jax.tree.leaves(self.get_param_names(args.item))
        return [_ThenChecksums(await super().async_save(directory, args), directory)]

    def finalize(self, directory: epath.Path) -> None:
        super().finalize(directory)
        checksums.require_complete(directory, self._names)
        if not directories.is_remote(directory):  # TensorStore has seen to its own files
            for file in (directory / "_METADATA", *(directory / checksums.FOLDER).iterdir()):
                with open(file, "ab") as stream:
                    os.fsync(stream.fileno())


def writer() -> Any:
    registry = _registry()
    inner = _Writer(type_handler_registry=registry)
    return ocp.PyTreeCheckpointHandler(handler_impl=inner, type_handler_registry=registry)


def _nested(flat: Mapping[Key, Any]) -> dict[str, Any]:
    return dict(flax_graphs.nest(list(flat.items())).raw_mapping)


def arguments(snapshot: manifest.Snapshot) -> Any:
    return ocp.args.PyTreeSave(_nested(snapshot.arrays), custom_metadata=snapshot.metadata)


def write(path: epath.Path, snapshot: manifest.Snapshot) -> None:
    """Orbax writes beside `path`, and renames the directory when it is complete."""
    with explained("The checkpoint could not be written."), ocp.Checkpointer(writer()) as saver:
        saver.save(path, args=arguments(snapshot))


def _restore(
    path: epath.Path, wanted: Mapping[Key, Any], at_a_time: int | None = None
) -> dict[Key, Any]:
    """Only the paths that have a `RestoreArgs` here."""
    registry = _registry()
    inner = ocp.BasePyTreeCheckpointHandler(
        restore_concurrent_bytes=at_a_time, type_handler_registry=registry
    )
    handler = ocp.PyTreeCheckpointHandler(handler_impl=inner, type_handler_registry=registry)
    partial: Any = {"partial_restore": True} if _HAS_PARTIAL_RESTORE else {"transforms": {}}
    item = _nested(dict.fromkeys(wanted, 0))
    found = handler.restore(path, args=ocp.args.PyTreeRestore(item, _nested(wanted), **partial))
    return {key: functools.reduce(dict.__getitem__, key, found) for key in wanted}


def _sharding_for(array: InFile, like: Any, default: Any) -> Any:
    """None for what is read by way of the host."""
    if isinstance(like, (np.ndarray, np.generic)) or not arrays.is_array(like):
        return None
    if array.type.form is Form.NUMBER or not arrays.fits_on_device(array.type.dtype):
        return None
    return arrays.sharding_of(like) or default


def _load(path: epath.Path, likes: Mapping[InFile, Any]) -> Iterator[tuple[InFile, Any]]:
    sizes = [array.type.bytes for array in likes]
    part = max(sum(sizes) // _PARTS, _SMALLEST_PART)
    default = jax.device_put(np.uint8(0)).sharding
    # Orbax paces what goes straight to its place. What is converted on the way is read in batches.
    direct: dict[InFile, Any] = {}
    batches, size = [direct], 0
    for array, like in likes.items():
        sharding, wanted = _sharding_for(array, like, default), ArrayType.of(like)
        request = (
            ocp.ArrayRestoreArgs(sharding=sharding, restore_type=jax.Array)
            if sharding
            else ocp.RestoreArgs(restore_type=np.ndarray)
        )
        if sharding and wanted and array.type.fits(wanted):
            direct[array] = request
            continue
        if size >= part:
            batches.append({})
            size = 0
        batches[-1][array] = request
        size += array.type.bytes
    for batch in filter(None, batches):
        with _reading(path):
            requests = {array.name: request for array, request in batch.items()}
            found = _restore(path, requests, max(part, 2 * max(sizes)))
        for array in batch:
            data = found.pop(array.name)
            yield array, data.item() if array.type.form is Form.NUMBER else arrays.raw(data)


def _reading(path: epath.Path) -> contextlib.AbstractContextManager[None]:
    return explained(f"The checkpoint at {path} cannot be read: it may be damaged or incomplete.")


def _load_checked(
    path: epath.Path, writers: int, likes: Mapping[InFile, Any]
) -> Iterator[tuple[InFile, Any]]:
    def check() -> None:
        keys = {".".join(array.name): array.name for array in likes}
        with _reading(path):
            names = checksums.damaged(path, keys, writers)
        if names:
            raise CheckpointError(
                f"The checkpoint at {path} is damaged or incomplete. These differ from what was "
                f"written:{listing(show(keys[name]) for name in names)}Use an earlier checkpoint, "
                "or restore the rest with `at=` or `rename=`."
            )

    processes.together(check)
    return _load(path, likes)


def _type_of(metadata: Any) -> ArrayType:
    dtype, shape = np.dtype(metadata.dtype), tuple(metadata.shape)
    if not isinstance(metadata, ocp.metadata.ScalarMetadata):
        return ArrayType(shape, dtype, Form.JAX if metadata.sharding else Form.NUMPY)
    is_number = dtype in map(np.dtype, (bool, int, float, complex))
    return ArrayType(shape, dtype, Form.NUMBER if is_number else Form.NUMPY_SCALAR)


def _add_described(source: Source, path: epath.Path) -> None:
    """For a checkpoint with no manifest. Orbax describes it with dicts and lists."""

    def describe(steps: tuple[Any, ...], metadata: Any) -> Any:
        key = tuple(str(step.key if hasattr(step, "key") else step.idx) for step in steps)
        if isinstance(metadata, ocp.metadata.ArrayMetadata):
            return InFile(_type_of(metadata), key)
        return _restore(path, {key: ocp.RestoreArgs(restore_type=str)})[key]

    tree = ocp.PyTreeCheckpointHandler().metadata(path).tree
    source.add(jax.tree_util.tree_map_with_path(describe, tree))
    if source.layout == 1:  # where a list became a dict
        source.containers.clear()


def source_of(path: epath.Path) -> Source:
    with _reading(path):
        if not _is_committed(path):
            raise ValueError("Orbax did not finish writing it")
        custom = json.loads((path / "_METADATA").read_bytes()).get("custom_metadata")
        source, writers = manifest.read(custom)
        if writers is None:
            _add_described(source, path)
    source.load = (
        functools.partial(_load, path)
        if writers is None
        else functools.partial(_load_checked, path, writers)
    )
    return source
