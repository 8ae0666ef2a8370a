import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

from compat._tools.verify.recording import reduction
from compat._tools.verify.recording.fingerprint import Fingerprint
from compat._tools.verify.recording.reduction import fingerprints
from compat_engine.adapters import jax_adapter

VALUES = np.random.default_rng(0).normal(size=(12, 6)).astype(np.float32)


def of(array):
    return Fingerprint.unpack(fingerprints([array])[0])


def assert_alike(got, want):
    assert (got.digest, got.not_finite) == (want.digest, want.not_finite)
    np.testing.assert_allclose(got.sketch, want.sketch, atol=1e-5 * want.size)
    np.testing.assert_allclose(got.size, want.size, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint32", "bool", "complex64"])
@pytest.mark.parametrize("size", [0, 1, 7, 2500])
def test_c_jax_and_numpy_agree(dtype, size, monkeypatch):
    values = np.random.default_rng(size).normal(size=size) * 9
    if "float" in dtype and size > 1:
        values[-4:] = np.nan, np.inf, -np.inf, -1e9
    array = jnp.asarray(values).astype(dtype)
    in_c = of(np.array(array))
    assert_alike(of(np.repeat(np.array(array), 2)[::2]), in_c)
    monkeypatch.setattr(reduction, "_in_c", None)
    assert_alike(of(array), in_c)
    assert_alike(of(np.array(array)), in_c)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_array_that_was_read_can_still_be_donated(dtype):
    array = jnp.asarray(VALUES, dtype) + 1
    of(array)
    jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    assert array.is_deleted()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e37])
def test_the_size_is_the_root_mean_square(scale):
    expected = np.sqrt(np.mean(VALUES.astype(float) ** 2)) * scale
    assert of(jnp.asarray(abs(VALUES) * scale)).size == pytest.approx(expected, rel=1e-5)


def test_sketches_tell_the_distance_of_large_arrays():
    first, noise = np.random.default_rng(0).normal(size=(2, 600, 500)).astype(np.float32)
    assert 0.5e-4 < of(jnp.asarray(first + 1e-4 * noise)).distance(of(first)) < 1.5e-4


@pytest.mark.parametrize("reorder", [np.flipud, np.fliplr, lambda x: x[[1, 0, *range(2, 12)]]])
def test_a_permutation_shows(reorder):
    moved = reorder(VALUES)
    distance = np.sqrt(np.mean((moved - VALUES) ** 2))
    assert 0.3 < of(moved).distance(of(VALUES)) / distance < 2
    assert of(moved).digest != of(VALUES).digest


def test_each_kind_and_place_of_what_is_not_finite_shows():
    arrays = [[0, 1], [np.nan, 1], [1, np.nan], [np.inf, 1], [-np.inf, 1]]
    found = [of(np.array(array, np.float32)) for array in arrays]
    assert len({each.not_finite for each in found}) == len(arrays)
    assert all(np.isfinite(each.sketch).all() for each in found)


@pytest.mark.parametrize("spec", [P("a", "b"), P(None, "a"), P()])
def test_sharding_and_the_programs_settings_do_not_matter(spec):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    array = jax.device_put(VALUES, NamedSharding(mesh, spec))
    with jax_adapter.use_mesh(mesh), jax.transfer_guard("disallow"):
        assert_alike(of(array), of(VALUES))


def test_a_key_is_its_data_and_a_deleted_array_is_nothing():
    key, array = jax.random.key(3), jnp.ones(2)
    assert_alike(of(key), of(np.array([0, 3], np.uint32)))
    assert of(array).size == 1
    array.delete()
    assert fingerprints([array, jax.ShapeDtypeStruct((2,), jnp.float32)]) == [b"", b""]


def test_a_mask_does_not_swamp_the_other_logits():
    logits = np.where(np.arange(6) == 0, np.float32(-1e9), VALUES)
    assert of(logits).size == pytest.approx(np.sqrt(np.sum(VALUES[:, 1:] ** 2) / 72), rel=1e-5)
    assert of(logits).not_finite != of(np.roll(logits, 1)).not_finite


def test_an_offloaded_array_is_read():
    device = jax.devices()[0]
    if "pinned_host" not in [memory.kind for memory in device.addressable_memories()]:
        pytest.skip("this JAX has no host memory on the CPU")
    host = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
    assert_alike(of(jax.device_put(VALUES, host)), of(VALUES))
