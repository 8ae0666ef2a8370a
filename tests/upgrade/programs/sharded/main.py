"""Filters for shardings and for the axes of a result."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(jax.devices()[:1], ("model",))
SPLIT, WHOLE = (NamedSharding(mesh, PartitionSpec(axis)) for axis in ("model", None))
SHARDINGS = nnx.StateSharding({nnx.Param: SPLIT, ...: WHOLE})


@nnx.jit(in_shardings=(SHARDINGS, WHOLE))
def normalize(norm, x):
    return norm(x).std()


@nnx.vmap(in_axes=0, out_axes=nnx.StateAxes({nnx.Param: 0, ...: None}))
def make(key):
    return nnx.BatchNorm(2, scale_init=nnx.initializers.normal(), rngs=nnx.Rngs(key))


def main():
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    x = jnp.arange(8.0).reshape(4, 2)
    print(x.sharding.num_devices)
    for _ in range(2):
        print(normalize(norm, x), norm.mean.value)
    norms = make(jax.random.split(jax.random.key(0), 3))
    print(norms.scale.value.sum(), norms.mean.value.shape)


main()
