"""Arrays as they are stored, and as a target wants them back. A key is stored as its data."""

import enum
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from compat_engine.adapters import jax_adapter
from compat_engine.errors import CheckpointError
from compat_engine.objects.walk import NUMBER_TYPES

_NUMBER_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_ARRAY_CLASSES = (*jax_adapter.ARRAY_CLASSES, np.generic)
# These are asked for each array while a training loop waits.
is_of_kind = functools.cache(jnp.issubdtype)
_dtype_name = functools.cache(str)


def is_array(value: object) -> bool:
    return isinstance(value, _ARRAY_CLASSES)


def is_key(value: Any) -> bool:
    return is_array(value) and is_of_kind(value.dtype, jax.dtypes.prng_key)


def raw(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


@functools.cache
def _key_type(dtype: DTypeLike) -> tuple[object, tuple[int, ...]]:
    """The implementation, and the shape of one key's data."""
    with jax_adapter.plain_settings():
        sample = jnp.zeros((), dtype)
        return jax.random.key_impl(sample), raw(sample).shape


def as_key(data: jax.Array, like: Any) -> jax.Array:
    impl = _key_type(like.dtype)[0] if is_key(like) else None
    return jax.random.wrap_key_data(data, impl=impl)


class Form(str, enum.Enum):
    """What kind of object holds the numbers. Checkpoints store these words."""

    JAX = "jax"
    WEAK = "weak"
    REF = "ref"
    NUMPY = "numpy"
    NUMPY_SCALAR = "numpy scalar"
    NUMBER = "number"
    """A Python number, which has no width of its own."""


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: "np.dtype[np.generic]"
    form: Form = Form.JAX
    key_impl: str | None = None
    """If it is known to be the data of random keys."""

    @classmethod
    def of(cls, value: Any) -> "ArrayType | None":
        if type(value) in NUMBER_TYPES:
            return cls((), np.dtype(type(value)), Form.NUMBER)
        if isinstance(value, (np.ndarray, np.generic)):
            form = Form.NUMPY if isinstance(value, np.ndarray) else Form.NUMPY_SCALAR
            return cls(value.shape, value.dtype, form)
        if not is_array(value):
            return None
        form = Form.WEAK if getattr(value, "weak_type", False) else Form.JAX
        form = Form.REF if jax_adapter.is_ref(value) else form
        if is_key(value):
            impl, width = _key_type(value.dtype)
            name = jax_adapter.key_impl_name(impl)
            return cls((*value.shape, *width), np.dtype(np.uint32), form, name)
        return cls(tuple(value.shape), value.dtype, form)

    def to_json(self) -> list[object]:
        return [self.shape, _dtype_name(self.dtype), self.form, self.key_impl]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "ArrayType":
        shape, dtype, form, key_impl = fields
        return cls(tuple(shape), np.dtype(dtype), Form(form), key_impl)

    def like(self) -> object:
        """Stands in for the target's array where the target has none."""
        zero = np.zeros((), self.dtype)
        if self.form in (Form.NUMBER, Form.NUMPY_SCALAR):
            return zero.item() if self.form is Form.NUMBER else zero[()]
        if self.form is Form.NUMPY:
            return np.broadcast_to(zero, self.shape)
        data = jax.ShapeDtypeStruct(self.shape, self.dtype)
        wrap = functools.partial(jax.random.wrap_key_data, impl=self.key_impl)
        return jax.eval_shape(wrap, data) if self.key_impl else data

    def fits(self, other: "ArrayType", cast: bool = False) -> bool:
        if self.shape != other.shape or len({self.key_impl, other.key_impl} - {None}) > 1:
            return False
        kinds: tuple[DTypeLike, ...] = (jnp.floating,) if cast else ()
        if Form.NUMBER in (self.form, other.form):
            kinds = _NUMBER_KINDS
        dtypes = self.dtype, other.dtype
        return bool(self.dtype == other.dtype) or any(
            all(jnp.issubdtype(dtype, kind) for dtype in dtypes) for kind in kinds
        )

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def __str__(self) -> str:
        if self.form is Form.NUMBER:
            return f"a Python {type(self.like()).__name__}"
        array = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        return f"{self.key_impl} keys of {array}" if self.key_impl else array


def sharding_of(like: object) -> Any:
    """None for an array that JAX may still move to where it is needed, and for host values."""
    if not getattr(like, "committed", True):
        return None
    return jax_adapter.with_devices(getattr(like, "sharding", None))


def fits_on_device(dtype: DTypeLike) -> bool:
    """Unless `jax_enable_x64` is on, JAX narrows 64 bits to 32."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def check_placeable(like: Any, name: str) -> None:
    sharding, wanted = sharding_of(like), getattr(like, "sharding", None)
    if sharding is None and jax_adapter.is_abstract(like) and any(getattr(wanted, "spec", ())):
        raise CheckpointError(
            f"`{name}` is sharded over a mesh that has no devices. Restore under `jax.set_mesh`."
        )
    try:
        if sharding:
            sharding.shard_shape(like.shape)
    except ValueError as error:
        raise CheckpointError(f"`{name}` cannot have the target's sharding: {error}") from None


def _converted(value: Any, dtype: DTypeLike, name: str) -> object:
    if value.dtype == dtype:
        return value
    if value.dtype == object:  # a Python int of more than 64 bits
        value = np.asarray(value, float)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = value.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        is_lost = converted != value
    else:
        finite = jnp.isfinite if isinstance(value, jax.Array) else np.isfinite
        is_lost = finite(value) & ~finite(converted)
    if is_lost.any():
        number = "a number" if value.shape else f"the number {value}"
        raise CheckpointError(f"`{name}` has {number}, which is out of range for {dtype}.")
    return converted


def placed_like(value: Any, like: Any, name: str, is_weak: bool = False) -> object:
    """Stored data in the form and the place of `like`. The result may keep its memory."""
    if type(like) in NUMBER_TYPES:
        return type(like)(value if type(value) in NUMBER_TYPES else np.asarray(value).item())
    if isinstance(like, (np.ndarray, np.generic)):
        on_host = np.require(_converted(np.asarray(value), like.dtype, name), requirements="W")
        return on_host if isinstance(like, np.ndarray) else on_host[()]
    dtype = np.dtype(np.uint32) if is_key(like) else like.dtype
    if not fits_on_device(dtype):
        raise CheckpointError(f"`{name}` is a JAX array of {dtype}. Turn on `jax_enable_x64`.")
    if type(value) in NUMBER_TYPES:
        is_weak = type(value) is not bool and jnp.result_type(type(value)) == dtype
    elif value.dtype != dtype:
        is_weak = False
    value = _converted(value if isinstance(value, jax.Array) else np.asarray(value), dtype, name)
    sharding = sharding_of(like)
    if sharding and not sharding.is_fully_addressable and not isinstance(value, jax.Array):
        value = jax.make_array_from_callback(value.shape, sharding, np.asarray(value).__getitem__)
    if not isinstance(value, jax.Array) or (sharding and value.sharding != sharding):
        value = jax.device_put(value, sharding)
    is_committed = bool(sharding) or len(value.sharding.device_set) > 1
    value = jax_adapter.relabelled(value, committed=is_committed, weak_type=is_weak)
    return as_key(value, like) if is_key(like) else value
