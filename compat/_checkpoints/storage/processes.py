"""Keeping several processes in step, so that none waits for one that has raised."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from compat_engine.adapters import jax_adapter
from compat_engine.errors import CheckpointError

T = TypeVar("T")


def gather(value: object) -> list[Any]:
    """The value of each process, by way of JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    with jax_adapter.plain_settings():
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        padded = text.ljust(2 ** longest.bit_length())  # each length is compiled for
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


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
