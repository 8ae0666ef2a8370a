"""`with_old_rngs`: Flax's layers, keeping the `Rngs` that they are given as on Flax 0.10.

The classes have the names of Flax's, which programs print and compare. Pickles refer to them here.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from compat_engine.adapters import flax as flax_adapter
from compat_engine.adapters.flax import nnx, set_attribute

F = TypeVar("F", bound=Callable[..., Any])


def _bind(names: str, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    """All as keywords. Later releases take fewer arguments by position, or in another order."""
    positions = names.split()
    if len(args) > len(positions):
        raise TypeError(f"Only these arguments may be given by position: {', '.join(positions)}.")
    return dict(**dict(zip(positions, args, strict=False)), **kwargs)


def _given_or_new(rngs: object) -> object:
    return nnx.Rngs(0) if rngs is None else rngs


class Dropout(nnx.Dropout):  # type: ignore[misc]
    def __init__(self, *args: object, **kwargs: object) -> None:
        options = _bind("rate broadcast_dims deterministic rng_collection rngs", args, kwargs)
        rngs = options.pop("rngs", None)
        super().__init__(**options)
        set_attribute(self, "rngs", rngs)


class MultiHeadAttention(nnx.MultiHeadAttention):  # type: ignore[misc]
    def __init__(
        self, *args: object, rngs: object, keep_rngs: bool = True, **kwargs: object
    ) -> None:
        positions = "num_heads in_features qkv_features out_features in_kv_features"
        options = _bind(positions, args, kwargs)
        if flax_adapter.ATTENTION_MAY_DROP_RNGS:
            options["keep_rngs"] = False
        super().__init__(**options, rngs=rngs)
        set_attribute(self, "rngs", rngs if keep_rngs and self.dropout_rate > 0 else None)

    def __call__(self, *args: object, rngs: object = None, **kwargs: object) -> Any:
        # Flax looks up the `dropout` stream only in an `Rngs` that comes with the call.
        return super().__call__(*args, rngs=self.rngs if rngs is None else rngs, **kwargs)


class _Cell:
    def __init__(self, *args: object, rngs: object, **kwargs: object) -> None:
        cast(Any, super()).__init__(*args, rngs=rngs, **kwargs)
        set_attribute(self, "rngs", rngs)


class SimpleCell(_Cell, flax_adapter.SimpleCell):  # type: ignore[misc]
    pass


class GRUCell(_Cell, flax_adapter.GRUCell):  # type: ignore[misc]
    pass


class LSTMCell(_Cell, flax_adapter.LSTMCell):  # type: ignore[misc]
    pass


class OptimizedLSTMCell(_Cell, flax_adapter.OptimizedLSTMCell):  # type: ignore[misc]
    pass


class RNN(flax_adapter.RNN):  # type: ignore[misc]
    def __init__(self, *args: object, **kwargs: object) -> None:
        positions = (
            "cell time_major return_carry reverse keep_order unroll rngs state_axes broadcast_rngs"
        )
        options = _bind(positions, args, kwargs)
        rngs = options.pop("rngs", None)
        super().__init__(**options)
        set_attribute(self, "rngs", _given_or_new(rngs))

    def __call__(
        self, inputs: Any, *, initial_carry: object = None, rngs: object = None, **options: object
    ) -> Any:
        if initial_carry is None:
            is_time_major = _setting(self, options, "time_major")
            step_shape = list(inputs.shape)
            del step_shape[0 if is_time_major else -1 - self.cell.num_feature_axes]
            rngs = self.rngs if rngs is None else rngs
            initial_carry = self.cell.initialize_carry(tuple(step_shape), rngs)
        # Flax forks `rngs` even when it has a carry, so it gets a spare one. Its `split_rngs` puts
        # the keys of `broadcast_rngs` back only in legacy mode.
        with flax_adapter.legacy_switches():
            return super().__call__(
                inputs, initial_carry=initial_carry, rngs=nnx.Rngs(0), **options
            )


class Bidirectional(flax_adapter.Bidirectional):  # type: ignore[misc]
    def __init__(self, *args: object, rngs: object = None, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        set_attribute(self, "rngs", _given_or_new(rngs))

    def __call__(
        self, inputs: object, *, initial_carry: Any = None, rngs: object = None, **options: object
    ) -> Any:
        # Flax's method would hand on one stream, where a user's cell expects the whole `Rngs`.
        returns_carry = _setting(self, options, "return_carry")
        shared = {"seq_lengths": None, **options} | {
            "time_major": _setting(self, options, "time_major"),
            "return_carry": True,
            "rngs": self.rngs if rngs is None else rngs,
        }
        first, last = (None, None) if initial_carry is None else initial_carry
        ahead = self.forward_rnn(inputs, initial_carry=first, **shared | {"reverse": False})
        backwards = shared | {"reverse": True, "keep_order": True}
        behind = self.backward_rnn(inputs, initial_carry=last, **backwards)
        carries, outputs = zip(ahead, behind, strict=True)
        merged = jax.tree.map(self.merge_fn, *outputs)
        return (carries, merged) if returns_carry else merged


def _setting(layer: object, options: dict[str, object], name: str) -> object:
    """An option of the call, or else the layer's own."""
    return getattr(layer, name) if options.get(name) is None else options[name]


_CELLS = (SimpleCell, GRUCell, LSTMCell, OptimizedLSTMCell)
_LAYERS: tuple[type, ...] = (Dropout, MultiHeadAttention, *_CELLS, RNN, Bidirectional)


def with_old_rngs(layer: F, /) -> F:
    """Make one of Flax's layers draw its random numbers as on Flax 0.10, on every Flax.

    Up to Flax 0.10 these layers keep the `Rngs` that they are given. Later ones fork a stream from
    it or keep nothing, which changes the masks, the state paths and the weights drawn afterwards.

    Args:
        layer: `nnx.Dropout`, `MultiHeadAttention`, `SimpleCell`, `GRUCell`, `LSTMCell`,
            `OptimizedLSTMCell`, `RNN` or `Bidirectional`, or a `functools.partial` of one.

    Returns:
        A subclass that takes the arguments of Flax 0.10, or a `partial` of it. Anything else is
        returned as it is. So is your own subclass of a layer: derive it from the result instead.

    Modes:
        Layers that are given one `Rngs` share it, which tree mode refuses.

    Example:
        >>> rngs = nnx.Rngs(dropout=0)
        >>> dropout = compat.with_old_rngs(nnx.Dropout)(0.5, rngs=rngs)
        >>> dropout.rngs is rngs, list(compat.state(dropout)["rngs"])
        (True, ['dropout'])
    """
    given: object = layer
    if type(given) is functools.partial and (func := with_old_rngs(given.func)) is not given.func:
        return cast(F, functools.partial(func, *given.args, **given.keywords))
    return cast(F, next((ours for ours in _LAYERS if ours.__bases__[-1] is layer), layer))
