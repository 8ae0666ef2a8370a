"""A training that resumes from the folder that it is given, and prints its losses at the end."""

import dataclasses
import json
import sys

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import compat

MESH = Mesh(np.array(jax.devices()), ("all",))
TX = optax.adam(0.01)


@dataclasses.dataclass
class Run:
    model: nnx.Module
    optimizer: compat.Optimizer
    shuffler: np.random.Generator
    losses: list


def create():
    rngs = nnx.Rngs(params=0, dropout=1)
    model = nnx.Sequential(
        nnx.Linear(8, 16, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(16, 8, rngs=rngs),
    )
    return model, compat.Optimizer(model, TX, wrt=nnx.Param)


def sharding(path, variable):
    return NamedSharding(MESH, P("all") if path[-1] == "kernel" else P())


def train(folder, steps):
    shardings = compat.prefix(compat.eval_shape(create), sharding)
    create_sharded = compat.jit(create, out_shardings=shardings)

    @compat.jit(donate_argnums=(0, 1), in_shardings=(*shardings, None))
    def step(model, optimizer, x):
        loss, grads = compat.value_and_grad(lambda m: ((m(x) - x) ** 2).mean(), wrt=nnx.Param)(
            model
        )
        optimizer.update(model, grads)
        return loss

    with compat.CheckpointManager(folder, max_to_keep=1, save_interval_steps=2) as manager:
        is_new = manager.latest_step() is None
        objects = create_sharded() if is_new else compat.eval_shape(create_sharded)
        run = Run(*objects, np.random.default_rng(0 if is_new else None), [])
        if not is_new:
            manager.restore(run)
        for number in range(len(run.losses), steps):
            run.losses.append(step(run.model, run.optimizer, run.shuffler.random((4, 8), "f4")))
            manager.save(number, run)
            print(number, flush=True)
    print(json.dumps([float(loss) for loss in run.losses]))


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
