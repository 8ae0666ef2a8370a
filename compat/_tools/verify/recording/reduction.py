"""Reduce arrays to fingerprints where they lie: shard by shard, and with no communication."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from compat._tools.verify.recording.by_identity import ByIdentity
from compat._tools.verify.recording.fingerprint import WIDTH, Fingerprint
from compat_engine.adapters import jax_adapter, jax_programs
from compat_engine.plan import native

_in_c: Callable[[Any, Any, float], bytes] | None = None
if not native.IS_REFUSED:
    with contextlib.suppress(ImportError):
        from compat._tools.verify.recording._sums import fingerprint as _in_c

_CHUNK = 1 << 15
"""Of a NumPy array, which bounds the temporaries."""
_MASK = -1e8
"""A masked logit would swamp the others, so it counts as minus infinity."""
_WRAP = 1 << 32
_U32 = np.uint32

_FLOAT32, _WORDS = np.dtype(np.float32), {np.dtype(np.int32), np.dtype(_U32)}

_known = ByIdentity[bytes]()
"""What one call returns, the next is given."""


def scrambled(position: Any) -> Any:
    """32 bits that look random. Stored fingerprints depend on every constant here."""
    bits = position + _U32(0x9E3779B9)
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = (bits ^ (bits >> _U32(shift))) * _U32(factor)
    return bits ^ (bits >> _U32(15))


def positions(xp: Any, x: Any, start: Any, strides: tuple[int, ...]) -> Any:
    """Of each element in the flat array, of which `x` may be a shard."""
    for axis, (size, stride) in enumerate(zip(x.shape, strides, strict=True)):
        steps = xp.arange(size, dtype=_U32) * _U32(stride % _WRAP)
        start = start + steps.reshape([size if at == axis else 1 for at in range(x.ndim)])
    return start


def _weight(bits: Any, projection: int) -> Any:
    """Four of the bits, with mean 0 and variance 1."""
    nibble = (bits >> _U32(4 * projection)) & _U32(15)
    return (nibble.astype(np.float32) - np.float32(7.5)) * np.float32(21.25**-0.5)


def _exact(x: Any, values: Any) -> Any:
    """32 bits of each element, for the digest."""
    if x.dtype.itemsize == 8:
        wide = x.view(np.uint64)
        return (wide >> np.uint64(32)).astype(_U32) + scrambled(wide.astype(_U32))
    return values.view(_U32) if _is_float(x.dtype) else x.astype(_U32)


@functools.cache
def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _lowest(x: Any) -> float:
    return _MASK if x.size > 1 and _is_float(x.dtype) else -math.inf


def _sums(xp: Any, x: Any, start: Any, strides: tuple[int, ...]) -> Any:
    """For NumPy or JAX, as one uint32 vector. `start` is the flat position of the first element."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        x, start = xp.stack([x.real, x.imag], -1), start * _U32(2)
        strides = (*(2 * stride for stride in strides), 1)
    bits, values = scrambled(positions(xp, x, start, strides)), x.astype(np.float32)
    exact = _exact(x, values)
    is_finite = xp.isfinite(values) & (values > np.float32(_lowest(x)))
    oddity = xp.where(xp.isnan(values), _U32(1), xp.where(values > 0, _U32(3), _U32(5)))
    finite = xp.where(is_finite, values, np.float32(0))
    peak = xp.abs(finite).max()
    scaled = finite / xp.where(peak > 0, xp.minimum(peak, 2.0**100), np.float32(1))  # for squares
    floats = [*(scaled * _weight(bits, at) for at in range(WIDTH)), scaled * scaled]
    digests = [scrambled(exact ^ bits), xp.where(is_finite, _U32(0), oddity * (bits | _U32(1)))]
    terms = [*(term.astype(np.float32) for term in floats), *digests]
    terms = _row_sums(terms) if xp is jnp else terms
    totals = [xp.stack(part).reshape(len(part), -1) for part in (terms[:-2], terms[-2:])]
    of_floats, of_digests = (part.sum(1, dtype=part.dtype) for part in totals)
    return xp.concatenate([peak.reshape(1).view(_U32), of_floats.view(_U32), of_digests])


def _row_sums(terms: list[Any]) -> list[Any]:
    """One pass for all, or XLA would store each term. It adds one by one, so rows are short."""
    size = terms[0].size
    width = next((width for width in range(256, 15, -1) if size % width == 0), size)
    rows = [term.reshape(-1, width) for term in terms]
    zeros = [np.zeros((), term.dtype) for term in terms]
    return list(jax.lax.reduce(rows, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,)))


_on_device = jax_programs.own_jit(functools.partial(_sums, jnp), static_argnums=2)


def _parts(array: Any) -> Iterator[tuple[int, Any]]:
    """The number of elements and the sums of each part that this process has."""
    if isinstance(array, np.ndarray):
        for start in range(0, array.size, _CHUNK):
            chunk = array.flat[start : start + _CHUNK]
            with np.errstate(all="ignore"):
                yield chunk.size, _sums(np, chunk, _U32(start % _WRAP), (1,))
        return
    strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
    shards = {0: array}
    if len(array.sharding.device_set) > 1:
        shards = {  # one of each set of replicas
            sum(
                (part.start or 0) * n for part, n in zip(shard.index, strides, strict=True)
            ): shard.data
            for shard in array.addressable_shards
        }
    for start, shard in shards.items():
        if shard.size:
            yield shard.size, _on_device(_in_device_memory(shard), _U32(start % _WRAP), strides)


def _in_device_memory(shard: Any) -> Any:
    if shard.sharding.memory_kind != "pinned_host":
        return shard
    (device,) = shard.sharding.device_set
    own = jax.sharding.SingleDeviceSharding(device, memory_kind=device.default_memory().kind)
    return jax.device_put(shard, own)


def _combined(parts: list[tuple[int, Any]], is_scalar: bool) -> bytes:
    count = sum(size for size, _ in parts) or 1
    table = np.array([np.asarray(sums) for _, sums in parts], _U32).reshape(-1, WIDTH + 4)
    floats = table[:, :-2].view(np.float32).astype(np.float64)
    scales = np.minimum(floats[:, 0], 2.0**100)
    sketch = scales @ floats[:, 1:-1] / math.sqrt(count)
    if is_scalar:  # so that it can be shown
        sketch = np.full(WIDTH, sketch[0] / _FIRST_WEIGHT)
    size = math.sqrt(scales**2 @ floats[:, -1] / count)
    digest, not_finite = table[:, -2:].sum(0, dtype=_U32).tolist()
    return Fingerprint(sketch.tolist(), size, digest, not_finite).pack()


_FIRST_WEIGHT = float(_weight(scrambled(np.zeros(1, _U32)), 0)[0])


def fingerprints(arrays: Sequence[Any]) -> list[bytes]:
    """Packed, and empty for an array that has no contents."""
    found = _known.get_all(arrays)
    if new := [at for at, packed in enumerate(found) if not packed or arrays[at].is_deleted()]:
        for at, packed in zip(new, fresh_fingerprints([arrays[at] for at in new]), strict=True):
            found[at], array = packed, arrays[at]
            if type(array) is jax_programs.ConcreteArray or _is_key(array):  # Others can change.
                _known.put(array, packed)
    return cast(list[bytes], found)


def fresh_fingerprints(arrays: Sequence[Any]) -> list[bytes]:
    """For arrays that will not come again."""
    found = list(map(_at_once, arrays))
    if None in found:
        with jax_adapter.plain_settings():
            waiting = {at: _plain(arrays[at]) for at, packed in enumerate(found) if packed is None}
            started = [_at_once(array) or list(_parts(array)) for array in waiting.values()]
            for (at, array), parts in zip(waiting.items(), started, strict=True):  # now awaited
                is_scalar = array.size == 1 and array.dtype.kind != "c"
                found[at] = parts if isinstance(parts, bytes) else _combined(parts, is_scalar)
    return cast(list[bytes], found)


def _at_once(array: Any) -> bytes | None:
    """None if that takes a program."""
    if (x := jax_programs.host_view(array)) is None:
        is_abstract = isinstance(array, jax_adapter.Tracer | jax.ShapeDtypeStruct)
        return b"" if is_abstract or (hasattr(array, "is_deleted") and array.is_deleted()) else None
    if _in_c is None or not ((flags := x.flags).c_contiguous and flags.aligned):
        return None
    if x.dtype is _FLOAT32:
        return _in_c(x, x, _MASK if x.size > 1 else -math.inf)
    if x.dtype.kind == "c":
        return None
    if x.dtype in _WORDS:  # a count or a key, which is its own bits
        return _in_c(x.astype(np.float32), x, -math.inf)
    with np.errstate(all="ignore"):
        values = (x := x.reshape(-1)).astype(np.float32)
        return _in_c(values, _exact(x, values), _lowest(x))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key) and not jax_adapter.is_ref(array)


def _plain(array: Any) -> Any:
    array = array[...] if jax_adapter.is_ref(array) else array
    return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array
