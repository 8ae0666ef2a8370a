"""Orbax directories, through the part of its API that all its supported releases have."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from compat._checkpoints import arrays
from compat._checkpoints.arrays import ArrayType
from compat._checkpoints.holdings import Key
from compat_engine.adapters import flax_adapter
from compat_engine.errors import CheckpointError

_VERSION_KEY, _VERSION = "nnx_compat_layout", 1
_STREAMS_KEY = "layers_fork_rngs"
_READS = 32
"""A checkpoint is read in about this many parts, since a part is in memory twice for a moment."""
_SMALLEST_READ = 2**20


def is_checkpoint(path: epath.Path) -> bool:
    return bool(path.is_dir() and (path / "_METADATA").exists())


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, and `Exception` itself
        cause = str(error.__cause__ or error).partition(" [source locations")[0][:400]
        raise CheckpointError(f"{problem} Orbax {ocp.__version__} says: {cause}") from error


def write(path: epath.Path, tree: dict[str, Any]) -> None:
    """Orbax writes beside `path`, and renames the directory when it is complete."""
    custom = {_VERSION_KEY: _VERSION, _STREAMS_KEY: flax_adapter.STATE_HOLDS_VARIABLES}
    arguments = ocp.args.PyTreeSave(tree, custom_metadata=custom)
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        *((number, handlers.ScalarHandler()) for number in (int, float, complex)),
        (np.ndarray, handlers.NumpyHandler()),
        # Sharing the work between replicas fails on some pairs of Orbax and JAX.
        (jax.Array, handlers.ArrayHandler(use_replica_parallel=False)),
    )
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    with _explained(f"{path} could not be written."), ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=arguments)


def unfinished(path: epath.Path) -> list[epath.Path]:
    """What killed writes left beside `path`."""
    beside = path.parent.iterdir() if path.parent.is_dir() else ()
    return [each for each in beside if each.name.startswith(f"{path.name}.orbax-checkpoint-tmp")]


def wait_for_all_processes(name: str) -> None:
    ocp.multihost.sync_global_processes(f"compat:{name}")


def _key_of(path: tuple[Any, ...]) -> Key:
    """Orbax describes a checkpoint with dicts and lists."""
    return tuple(str(step.key if hasattr(step, "key") else step.idx) for step in path)


def _type_of(metadata: Any) -> ArrayType | None:
    if metadata is None:
        return None
    if not isinstance(metadata, ocp.metadata.ArrayMetadata):
        return ArrayType((), None)
    dtype = np.dtype(metadata.dtype)
    is_scalar = isinstance(metadata, ocp.metadata.ScalarMetadata)
    is_number = is_scalar and dtype in map(np.dtype, (bool, int, float, complex))
    return ArrayType(tuple(metadata.shape), dtype, is_number)


@dataclasses.dataclass
class _Request(ocp.RestoreArgs):  # type: ignore[misc]
    key: Key = ()
    stored: Any = None
    like: Any = None
    """None for what is not wanted."""


class _Reader(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Reads what is asked for, a part at a time. Orbax's partial restores differ by release."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Key, Any] = {}

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        wanted = [pair for pair in zip(infos, args, strict=True) if pair[1].like is not None]
        limit = max(sum(request.stored.bytes for _, request in wanted) // _READS, _SMALLEST_READ)
        part, size = [], 0
        for info, request in wanted:
            part.append((info, request))
            if (size := size + request.stored.bytes) >= limit:
                await self._read(part)
                part, size = [], 0
        await self._read(part)
        return [np.empty(0)] * len(infos)

    async def _read(self, part: list[tuple[Any, _Request]]) -> None:
        through_host, sharded = [], []
        for info, request in part:
            sharding = None if request.stored.is_number else arrays.sharding_of(request.like)
            if sharding is None:
                through_host.append((info, ocp.RestoreArgs(), request))
            else:
                sharded.append((info, ocp.ArrayRestoreArgs(sharding=sharding), request))
        handlers = ocp.type_handlers.NumpyHandler(), ocp.type_handlers.ArrayHandler()
        for handler, group in zip(handlers, (through_host, sharded), strict=True):
            if group:
                infos, args, requests = zip(*group, strict=True)
                values = await handler.deserialize(infos, args)
                for request, value in zip(requests, values, strict=True):
                    value = value.item() if request.stored.is_number else arrays.raw(value)
                    self.values[request.key] = arrays.placed_like(value, request.like)


class Directory:
    """One saved pytree."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._explained = functools.partial(
            _explained, f"The checkpoint at {path} cannot be read: it may be damaged or incomplete."
        )
        with self._explained():
            metadata = ocp.PyTreeCheckpointHandler().metadata(path)
        custom = metadata.custom_metadata if isinstance(metadata.custom_metadata, dict) else {}
        self.is_from_later_flax = bool(custom.get(_STREAMS_KEY))
        if custom.get(_VERSION_KEY, _VERSION) != _VERSION:
            raise CheckpointError(f"A later nnx-compat wrote {path}. Upgrade to restore it.")
        self._tree = metadata.tree
        leaves = jax.tree_util.tree_leaves_with_path(self._tree, is_leaf=lambda x: x is None)
        self.types = {_key_of(path): _type_of(leaf) for path, leaf in leaves}

    def read(self, likes: Mapping[Key, Any]) -> dict[Key, Any]:
        def request(path: tuple[Any, ...], _: object) -> _Request:
            key = _key_of(path)
            return _Request(_Request, key=key, stored=self.types[key], like=likes.get(key))

        requests, reader = jax.tree_util.tree_map_with_path(request, self._tree), _Reader()
        registry = ocp.type_handlers.create_type_handler_registry(
            (_Request, reader),
            (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax warns without it
        )
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        with self._explained(), ocp.Checkpointer(handler) as checkpointer:
            checkpointer.restore(self._path, args=ocp.args.PyTreeRestore(restore_args=requests))
        return reader.values
