"""Orbax directories, through its public API."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from compat._checkpoints.contents import arrays
from compat._checkpoints.contents.arrays import ArrayType, Form
from compat._checkpoints.contents.keys import Key, show
from compat._checkpoints.contents.sources import InFile, Source
from compat._checkpoints.formats import checksums, manifest
from compat._checkpoints.storage import directories, processes
from compat._graph import flax_graphs
from compat_engine.adapters import versions
from compat_engine.errors import CheckpointError, VersionError
from compat_engine.objects.layout import listing

with versions.importing_orbax():
    import orbax.checkpoint as ocp

_PARTS = 24
"""About one part in so many is on its way at a time, since it is in memory thrice for a moment."""
_SMALLEST_PART = 2**22
_is_committed = getattr(ocp.step, "is_path_finalized", None) or ocp.step.is_checkpoint_finalized


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, VersionError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, and `Exception` itself
        versions.require_orbax_fits_jax(error)
        cause = str(error.__cause__ or error).partition(" [source locations")[0][:400]
        raise CheckpointError(f"{problem} The cause: {cause}") from error


def _handler(cls: Any, **options: Any) -> Any:
    """It goes by the name of Orbax's own, so that a program without this library finds one."""
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        *((number, handlers.ScalarHandler()) for number in (int, float, complex)),
        (str, handlers.StringHandler()),
        (np.ndarray, handlers.NumpyHandler()),
        # Sharing the work between replicas fails on some pairs of Orbax and JAX.
        (jax.Array, handlers.ArrayHandler(use_replica_parallel=False)),
    )
    inner = cls(type_handler_registry=registry, **options)
    return ocp.PyTreeCheckpointHandler(handler_impl=inner, type_handler_registry=registry)


def _by_name(values: Iterable[object]) -> dict[str, Key]:
    """The arrays that Orbax stores, by the names that TensorStore has for them."""
    return {".".join(value.name): value.name for value in values if isinstance(value, InFile)}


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
        self._metadata = args.custom_metadata
        return [_ThenChecksums(await super().async_save(directory, args), directory)]

    def finalize(self, directory: epath.Path) -> None:
        super().finalize(directory)
        source, _ = manifest.read(self._metadata)
        checksums.require_complete(directory, _by_name(source.values.values()))
        if not directories.is_remote(directory):  # TensorStore has seen to its own files
            for file in (directory / "_METADATA", *(directory / checksums.FOLDER).iterdir()):
                with open(file, "ab") as stream:
                    os.fsync(stream.fileno())


def writer() -> Any:
    # With no limit, Orbax compresses all before it writes any. This one is its usual default.
    return _handler(_Writer, save_concurrent_bytes=96 * 10**9)


def _nested(flat: Mapping[Key, Any]) -> dict[str, Any]:
    return dict(flax_graphs.nest(list(flat.items())).raw_mapping)


def arguments(snapshot: manifest.Snapshot) -> Any:
    return ocp.args.PyTreeSave(_nested(snapshot.arrays), custom_metadata=snapshot.metadata)


def write(path: epath.Path, snapshot: manifest.Snapshot) -> None:
    """Orbax writes beside `path`, and renames the directory when it is complete."""
    with explained("The checkpoint could not be written."), ocp.Checkpointer(writer()) as saver:
        saver.save(path, args=arguments(snapshot))


def _sharding_for(array: InFile, like: Any, default: Any) -> Any:
    """None for what is read by way of the host."""
    if isinstance(like, (np.ndarray, np.generic)) or not arrays.is_array(like):
        return None
    if array.type.form is Form.NUMBER or not arrays.fits_on_device(array.type.dtype):
        return None
    return arrays.sharding_of(like) or default


def _batches(likes: Mapping[InFile, Any], part: int) -> list[dict[InFile, Any]]:
    """Orbax paces what goes straight to its place. What is converted on the way comes in parts."""
    default = jax.device_put(np.uint8(0)).sharding
    batches: list[dict[InFile, Any]] = [{}]
    size = 0
    for array, like in likes.items():
        sharding, wanted = _sharding_for(array, like, default), ArrayType.of(like)
        args = ocp.ArrayRestoreArgs(sharding=sharding, restore_type=jax.Array)
        if sharding and wanted and array.type.fits(wanted):
            batches[0][array] = args
            continue
        if size >= part:
            batches.append({})
            size = 0
        batches[-1][array] = args if sharding else ocp.RestoreArgs(restore_type=np.ndarray)
        size += array.type.bytes
    return batches


def _type_of(metadata: Any) -> ArrayType:
    dtype, shape = np.dtype(metadata.dtype), tuple(metadata.shape)
    if not isinstance(metadata, ocp.metadata.ScalarMetadata):
        return ArrayType(shape, dtype, Form.JAX if metadata.sharding else Form.NUMPY)
    is_number = dtype in map(np.dtype, (bool, int, float, complex))
    return ArrayType(shape, dtype, Form.NUMBER if is_number else Form.NUMPY_SCALAR)


def _key_of(steps: tuple[Any, ...]) -> Key:
    """Orbax describes a checkpoint with dicts and lists."""
    return tuple(str(step.key if hasattr(step, "key") else step.idx) for step in steps)


class _Reader:
    def __init__(self, path: epath.Path) -> None:
        self._path = path
        with self._explained():
            if not _is_committed(path):
                raise ValueError("Orbax did not finish writing it")
            custom = json.loads((path / "_METADATA").read_bytes()).get("custom_metadata")
            self.source, self._writers = manifest.read(custom)
            if self._writers:
                keys = _by_name(self.source.values.values()).values()
                self._outline = _nested(dict.fromkeys(keys, 0))
            else:
                self._outline = ocp.PyTreeCheckpointHandler().metadata(path).tree
                self.source.add(jax.tree_util.tree_map_with_path(self._describe, self._outline))
        if self.source.layout == 1:  # where a list became a dict
            self.source.containers.clear()

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(
            f"The checkpoint at {self._path} cannot be read: it may be damaged or incomplete."
        )

    def _describe(self, steps: tuple[Any, ...], metadata: Any) -> InFile | str:
        key = _key_of(steps)
        if isinstance(metadata, ocp.metadata.ArrayMetadata):
            return InFile(_type_of(metadata), key)
        return str(self._restore({key: ocp.RestoreArgs(restore_type=str)})[key])

    def _restore(self, wanted: Mapping[Key, Any], at_a_time: int | None = None) -> dict[Key, Any]:
        """Only the paths that have a `RestoreArgs` here."""

        def outlined(leaf: Callable[[Key], object]) -> Any:
            return jax.tree_util.tree_map_with_path(lambda at, _: leaf(_key_of(at)), self._outline)

        if hasattr(ocp, "PLACEHOLDER") or len(wanted) == len(jax.tree.leaves(self._outline)):
            item = outlined(lambda key: 0 if key in wanted else ocp.PLACEHOLDER)
            args = ocp.args.PyTreeRestore(
                item, outlined(lambda k: wanted.get(k, ocp.RestoreArgs()))
            )
        else:
            item = _nested(dict.fromkeys(wanted, 0))
            args = ocp.args.PyTreeRestore(item, _nested(wanted), transforms={})
        handler = _handler(ocp.BasePyTreeCheckpointHandler, restore_concurrent_bytes=at_a_time)
        found = jax.tree_util.tree_leaves_with_path(handler.restore(self._path, args=args))
        return {_key_of(steps): value for steps, value in found}

    def _require_whole(self, files: Iterable[InFile], writers: int) -> None:
        keys = _by_name(files)
        with self._explained():
            names = checksums.damaged(self._path, keys, writers)
        if names:
            raise CheckpointError(
                f"The checkpoint at {self._path} is damaged or incomplete. These differ from what "
                f"was written:{listing(show(keys[name]) for name in names)}Use an earlier "
                "checkpoint, or restore the rest with `at=` or `rename=`."
            )

    def load(self, likes: Mapping[InFile, Any]) -> Iterator[tuple[InFile, Any]]:
        if writers := self._writers:
            processes.together(lambda: self._require_whole(likes, writers))
        sizes = [array.type.bytes for array in likes]
        part = max(sum(sizes) // _PARTS, _SMALLEST_PART)
        # With an accelerator, what is on its way takes no room from the model.
        at_a_time = max(part, 2 * max(sizes)) + 1 if jax.default_backend() == "cpu" else None
        for batch in _batches(likes, part):
            with self._explained():
                found = self._restore(
                    {array.name: args for array, args in batch.items()}, at_a_time
                )
            for array in batch:
                data = found.pop(array.name)
                yield array, data.item() if array.type.form is Form.NUMBER else arrays.raw(data)


def source_of(path: epath.Path) -> Source:
    reader = _Reader(path)
    return dataclasses.replace(reader.source, load=reader.load)
