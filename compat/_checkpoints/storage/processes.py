"""Keeping several processes in step, so that none waits for one that has raised."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from compat_engine.adapters import jax_adapter
from compat_engine.errors import CheckpointError

T = TypeVar("T")


def gather(value: object) -> list[Any]:
    """The value of each process, by way of JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    with jax_adapter.plain_settings():
        longest = int(np.max(_rows(np.array([len(text)], np.int32))))
        padded = text.ljust(2 ** longest.bit_length())  # each length is compiled for
        rows = _rows(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def _rows(own: NDArray[Any]) -> list[NDArray[Any]]:
    """That of each process.

    JAX's `process_allgather` returns when one local device has finished. On the CPUs of an old JAX,
    the next exchange can then overtake this one on another device, which aborts the job.
    """
    devices = jax.devices()
    mesh = Mesh(np.array(devices), ("all",))
    apart, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["all"], []))
    table = jax.make_array_from_callback((len(devices), own.size), apart, lambda _: own[None])
    table = jax.jit(_unchanged, out_shardings=whole)(table).block_until_ready()
    owners = (device.process_index for device in devices)
    rows = dict(zip(owners, np.asarray(table.addressable_data(0)), strict=True))
    return [rows[process] for process in sorted(rows)]


def _unchanged(table: jax.Array) -> jax.Array:
    return table


def together(action: Callable[[], T]) -> T:
    """Every process does it. If it raises in one, it raises in all."""
    try:
        result = action()
    except Exception as error:
        gather(str(error) or repr(error))
        raise
    for index, problem in enumerate(gather(None)):
        if problem:
            raise CheckpointError(f"In process {index}: {problem}")
    return result


def on_first(action: Callable[[], T]) -> T:
    """Only the first process does it, and all get its result or its error."""
    result: T = gather(together(action if jax.process_index() == 0 else lambda: None))[0]
    return result
