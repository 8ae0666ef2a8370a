"""Text, lists, generators and the like, as JSON. Reading it can make only the types named here."""

import copy
import enum
import pathlib
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compat._checkpoints.contents import arrays
from compat._checkpoints.contents.arrays import ArrayType, Form

CONTAINERS = frozenset({list, tuple, deque, dict, OrderedDict, defaultdict})
"""Those that can be made from a checkpoint alone."""
_JSON_TYPES = frozenset({type(None), bool, int, float, str})
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, deque, int, float, str)}
_FACTORY_NAMES = {cls: name for name, cls in _FACTORIES.items()}
_PATH = type(pathlib.Path())
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class NotPlain(Exception):
    """It holds something that is not stored as JSON."""


def _bits_state(bits: np.random.BitGenerator) -> list[object]:
    """The seed decides what `spawn` gives."""
    if type(bits).__name__ not in _BIT_GENERATORS:
        raise NotPlain
    return [bits.state, getattr(bits.seed_seq, "state", None)]


def _bits(state: dict[str, object], seed: dict[str, Any] | None) -> Any:
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(np.random, name)(seed and np.random.SeedSequence(**seed))
    bits.state = state
    return bits


def _copy_bits(source: Any, target: Any) -> None:
    if isinstance(state := source.__getstate__(), dict):  # NumPy 1 leaves the seed out of it
        target.__init__(copy.deepcopy(source.seed_seq))
    target.__setstate__(state)


def _random_state(state: dict[str, object]) -> np.random.RandomState:
    made = np.random.RandomState(_bits(state, None))
    made.set_state(state)
    return made


def _python_random(state: tuple[object, ...]) -> random.Random:
    made = random.Random()
    made.setstate(state)
    return made


def _pairs(mapping: dict[object, object]) -> list[list[object]]:
    if len(set(map(str, mapping))) < len(mapping):  # they would have one path
        raise NotPlain
    return [list(pair) for pair in mapping.items()]


class _Codec(NamedTuple):
    name: str
    split: Callable[[Any], Any]
    build: Callable[[Any], Any]


_GENERATORS: dict[type, _Codec] = {
    np.random.Generator: _Codec(
        "Generator",
        lambda g: _bits_state(g.bit_generator),
        lambda s: np.random.Generator(_bits(*s)),
    ),
    np.random.RandomState: _Codec("RandomState", lambda g: g.get_state(False), _random_state),
    random.Random: _Codec("Random", random.Random.getstate, _python_random),
}
_CODECS: dict[type, _Codec] = {
    **{cls: _Codec(cls.__name__, list, cls) for cls in (tuple, set, frozenset)},
    dict: _Codec("dict", _pairs, dict),
    defaultdict: _Codec(
        "defaultdict",
        lambda table: [_FACTORY_NAMES.get(table.default_factory), _pairs(table)],
        lambda s: defaultdict(_FACTORIES.get(s[0]), s[1]),
    ),
    OrderedDict: _Codec("OrderedDict", _pairs, OrderedDict),
    deque: _Codec("deque", lambda items: [list(items), items.maxlen], lambda s: deque(*s)),
    complex: _Codec("complex", lambda z: [z.real, z.imag], lambda s: complex(*s)),
    bytes: _Codec("bytes", bytes.hex, bytes.fromhex),
    _PATH: _Codec("Path", str, pathlib.Path),
    **_GENERATORS,
}
_BUILDERS = {codec.name: codec.build for codec in _CODECS.values()}


class InlineArray(NamedTuple):
    """An array that came in the JSON, and is not yet in its form."""

    type: ArrayType
    data: object


class Member:
    """A member of an enum. Only the target knows the class."""

    def __init__(self, name: str) -> None:
        self.name = name

    def like(self, other: object) -> enum.Enum | None:
        return type(other).__members__.get(self.name) if isinstance(other, enum.Enum) else None


def is_generator(value: object) -> bool:
    return type(value) in _GENERATORS


def copied(value: Any) -> Any:
    if type(value) is np.random.Generator:  # NumPy 1 gives a copy a random seed
        made = copy.deepcopy(value)
        _copy_bits(value.bit_generator, made.bit_generator)
        return made
    return copy.deepcopy(value)


def is_storable_array(value: object) -> bool:
    if isinstance(value, jax.Array):
        return not (isinstance(value, jax.core.Tracer) or value.is_deleted())
    if not isinstance(value, (np.ndarray, np.generic)) or isinstance(value, np.ma.MaskedArray):
        return False
    dtype = value.dtype
    is_numeric = dtype.kind not in "mM" and (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b")
    return bool(is_numeric and dtype.isnative and dtype.char not in "gG")


def encode(value: Any, any_shape: bool = False) -> object:
    """A snapshot. Of arrays it takes only scalars, such as the losses in a list."""
    cls = type(value)
    if cls in _JSON_TYPES:
        return value
    if cls is list:
        return [item if type(item) in _JSON_TYPES else encode(item, any_shape) for item in value]
    if codec := _CODECS.get(cls):
        return {codec.name: encode(codec.split(value), any_shape or cls in _GENERATORS)}
    if is_storable_array(value) and not arrays.is_key(value) and (any_shape or not value.shape):
        array_type = ArrayType.of(value)
        assert array_type
        return {"array": [np.asarray(value).tobytes().hex(), *array_type.to_json()]}
    raise NotPlain


def encode_leaf(value: object, any_shape: bool = False) -> object:
    if isinstance(value, enum.Enum) and value.name in type(value).__members__:
        return {"enum": value.name}
    return encode(value, any_shape)


def decode(encoded: object, is_inside_leaf: bool = False) -> object:
    """An array that has a path of its own stays an `InlineArray`, for the target to shape."""
    if type(encoded) is list:
        return [decode(item, is_inside_leaf) for item in encoded]
    if type(encoded) is not dict:
        return encoded
    ((name, fields),) = encoded.items()
    if name == "enum":
        return Member(fields)
    if name == "array":
        array_type = ArrayType.from_json(fields[1:])
        data = np.frombuffer(bytearray.fromhex(fields[0]), array_type.dtype)
        data = data.reshape(array_type.shape)
        if array_type.form is Form.NUMPY_SCALAR:
            return data[()]
        return data if is_inside_leaf else InlineArray(array_type, data)
    is_container = name in ("tuple", "deque", "dict", "defaultdict", "OrderedDict")
    return _BUILDERS[name](decode(fields, is_inside_leaf or not is_container))


def updater(current: Any, saved: Any) -> Callable[[], object] | None:
    """What makes `current` equal to `saved` in place, so that all who hold it see the change."""
    cls = type(current)
    if cls in (list, deque) and type(saved) in (list, tuple, deque):
        return lambda: (current.clear(), current.extend(saved))
    if (isinstance(current, dict) and isinstance(saved, dict)) or cls is type(saved) is set:
        return lambda: (current.clear(), current.update(saved))
    if cls is not type(saved):
        return None
    if cls is random.Random:
        return lambda: current.setstate(saved.getstate())
    if cls is np.random.RandomState:
        state = saved.get_state(False)
        is_alike = state["bit_generator"] == current.get_state(False)["bit_generator"]
        return (lambda: current.set_state(state)) if is_alike else None
    if cls is np.random.Generator and type(current.bit_generator) is type(saved.bit_generator):
        return lambda: _copy_bits(saved.bit_generator, current.bit_generator)
    return None
