"""Flax's layers and optimizer: where they are, and `set_view` for the releases that lack it."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from compat_engine.adapters.flax.variables import nnx

# From the submodule, because `compat run` replaces names on `flax.nnx`.
_optimizers = importlib.import_module("flax.nnx.training.optimizer")
Optimizer, OptState = _optimizers.Optimizer, _optimizers.OptState
OptArray, OptVariable = _optimizers.OptArray, _optimizers.OptVariable

_recurrent = nnx.nn.recurrent
SimpleCell, GRUCell = _recurrent.SimpleCell, _recurrent.GRUCell
LSTMCell, OptimizedLSTMCell = _recurrent.LSTMCell, _recurrent.OptimizedLSTMCell
RNN, Bidirectional = _recurrent.RNN, _recurrent.Bidirectional

LinenBridge = nnx.bridge.ToNNX
BRIDGE_RENAMES = {"rngs": "to_nnx__rngs", "to_nnx__rngs": "rngs"}
"""The bridge's attributes that have another name in other releases."""

KEPT_RNGS = (
    nnx.Dropout,
    nnx.MultiHeadAttention,
    LinenBridge,
    _recurrent.RNNCellBase,
    RNN,
    Bidirectional,
)
"""The layers that on Flax 0.10 keep the `Rngs` that they are given."""
ATTENTION_MAY_DROP_RNGS = (
    "keep_rngs" in inspect.signature(nnx.MultiHeadAttention.__init__).parameters
)


def is_layer(cls: type) -> bool:
    """Whether it is one of Flax's own, other than the base of the user's cells."""
    return cls.__module__.startswith("flax.nnx.nn.") and cls.__name__ != "RNNCellBase"


def _dropout_view(self: Any, deterministic: bool | None = None) -> None:
    """
    Args:
      deterministic: True turns dropout off.
    """
    if deterministic is not None:
        self.deterministic = deterministic


def _batch_norm_view(self: Any, use_running_average: bool | None = None) -> None:
    """
    Args:
      use_running_average: True uses the stored statistics and leaves them unchanged.
    """
    if use_running_average is not None:
        self.use_running_average = use_running_average


def _attention_view(
    self: Any,
    deterministic: bool | None = None,
    decode: bool | None = None,
    batch_size: int | tuple[int, ...] | None = None,
    max_length: int | None = None,
) -> None:
    """
    Args:
      deterministic: True turns attention dropout off.
      decode: True attends one position at a time, through the cache.
      batch_size: The batch shape of a new cache.
      max_length: The number of positions in a new cache.
    """
    _dropout_view(self, deterministic)
    if decode is not None:
        self.decode = decode
        if batch_size is not None and max_length is not None and self.cached_key is None:
            batch = (batch_size,) if isinstance(batch_size, int) else batch_size
            self.init_cache((*batch, max_length, self.in_features), self.dtype)


_VIEWS: dict[type, Callable[..., None]] = {
    nnx.Dropout: _dropout_view,
    nnx.BatchNorm: _batch_norm_view,
    nnx.MultiHeadAttention: _attention_view,
}


def view_setter(cls: type) -> Callable[..., object] | None:
    """The class's `set_view`, or a stand-in for the layers that gained one later."""
    own: Callable[..., object] | None = getattr(cls, "set_view", None)
    return own or next((_VIEWS[base] for base in cls.__mro__ if base in _VIEWS), None)
