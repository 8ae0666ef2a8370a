"""Arrays as they are stored, and as a target wants them back. A key is stored as its data."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compat_engine.adapters import jax_adapter
from compat_engine.errors import CheckpointError
from compat_engine.objects.walk import NUMBER_TYPES

_NUMBER_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def raw(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


@functools.cache
def _key_type(dtype: Any) -> tuple[Any, tuple[int, ...]]:
    """The implementation, and the shape of one key's data."""
    with jax_adapter.plain_settings():
        sample = jnp.zeros((), dtype)
        return jax.random.key_impl(sample), raw(sample).shape


def as_key(data: Any, like: Any) -> Any:
    impl = _key_type(like.dtype)[0] if is_key(like) else None
    return jax.random.wrap_key_data(data, impl=impl)


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    """None for what is no array."""
    is_number: bool = False
    """A Python number, which has no width of its own."""

    @classmethod
    def of(cls, value: Any) -> "ArrayType":
        if type(value) in NUMBER_TYPES:
            return cls((), np.dtype(type(value)), is_number=True)
        if is_key(value):
            return cls((*value.shape, *_key_type(value.dtype)[1]), np.dtype(np.uint32))
        if isinstance(value, (*jax_adapter.ARRAY_CLASSES, np.generic)):
            return cls(tuple(value.shape), value.dtype)  # type: ignore[attr-defined]
        return cls((), None)

    def fits(self, other: "ArrayType") -> bool:
        if self.shape != other.shape or self.dtype is None or other.dtype is None:
            return False
        if self.is_number or other.is_number:
            dtypes = self.dtype, other.dtype
            return any(all(jnp.issubdtype(d, kind) for d in dtypes) for kind in _NUMBER_KINDS)
        return bool(self.dtype == other.dtype)

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape) * self.dtype.itemsize)

    def __str__(self) -> str:
        if self.dtype is None:
            return "no array"
        if self.is_number:
            return f"a Python {type(self.dtype.type().item()).__name__}"
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def sharding_of(like: Any) -> Any:
    """None for an array that JAX may still move to where it is needed, and for host values."""
    if not getattr(like, "committed", True):
        return None
    sharding: Any = getattr(like, "sharding", None)
    if hasattr(sharding, "mesh") and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax_adapter.context_mesh()  # an abstract mesh has no devices
        is_concrete = isinstance(mesh, jax.sharding.Mesh)
        return jax.sharding.NamedSharding(mesh, sharding.spec) if is_concrete else None
    return sharding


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


def placed_like(value: Any, like: Any) -> Any:
    """A stored value in the form and the place of `like`. It may keep a NumPy value's memory."""
    if type(like) in NUMBER_TYPES:
        return type(like)(np.asarray(value).item())
    if isinstance(like, (np.ndarray, np.generic)):
        on_host = np.require(value, like.dtype, "W")
        return on_host if isinstance(like, np.ndarray) else on_host[()]
    if type(value) is int and not (limits := jnp.iinfo(like.dtype)).min <= value <= limits.max:
        raise CheckpointError(f"The source has the number {value} in the place of a {like.dtype}.")
    if type(value) in NUMBER_TYPES and jnp.result_type(value) != like.dtype:
        value = np.asarray(value, like.dtype)  # otherwise it stays weakly typed
    sharding = sharding_of(like)
    if sharding and not sharding.is_fully_addressable and not isinstance(value, jax.Array):
        whole = np.asarray(value, ArrayType.of(like).dtype)
        value = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    value = jax.device_put(value, sharding)
    return as_key(value, like) if is_key(like) else value
