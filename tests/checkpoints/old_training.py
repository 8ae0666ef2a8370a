"""A program for Flax 0.10. Halfway through, it saves its state in each way that users do.

It writes into the folder that it is given, with the losses of the second half.
"""

import json
import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import compat

HALF = 3
TX = optax.adam(0.05)


def same_random_numbers():
    """The default of this flag changed in JAX 0.5."""
    return jax.threefry_partitionable(True)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(params=seed, dropout=seed + 1)
        self.body = nnx.Sequential(
            nnx.Linear(4, 4, use_bias=False, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.25, rngs=rngs),
        )
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.head.kernel = self.body.layers[0].kernel


def loss_of(model, x):
    return jnp.mean((model.head(model.body(x)) - jnp.sin(x)) ** 2)


def batch(step):
    return np.cos(np.arange(32, dtype="f4") * (step + 1)).reshape(8, 4)


def without_typed_keys(tree):
    def raw(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(raw, tree)


def save(folder, model, optimizer):
    compat.save(folder / "compat", optimizer)
    compat.save(folder / "compat-both", {"model": model, "optimizer": optimizer})
    state = nnx.state(optimizer)
    pure = without_typed_keys(state).to_pure_dict()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", without_typed_keys(state))
        checkpointer.save(folder / "orbax-pure", pure)
        if hasattr(ocp, "v1"):  # earlier releases cannot store a typed key
            checkpointer.save(folder / "orbax-keys", state)
    with ocp.CheckpointManager(folder / "manager") as manager:
        manager.save(HALF, args=ocp.args.StandardSave(without_typed_keys(state)))
    (folder / "state.msgpack").write_bytes(flax.serialization.to_bytes(pure))
    (folder / "state.pickle").write_bytes(pickle.dumps(state))


def main(folder):
    model = Net(0)
    optimizer = nnx.Optimizer(model, TX)
    losses = []
    for step in range(2 * HALF):
        if step == HALF:
            save(folder, model, optimizer)
        loss, grads = nnx.value_and_grad(loss_of)(model, batch(step))
        optimizer.update(grads)
        losses.append(float(loss))
    (folder / "losses.json").write_text(json.dumps(losses[HALF:]))


if __name__ == "__main__":
    with same_random_numbers():
        main(Path(sys.argv[1]).absolute())
