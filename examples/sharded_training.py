"""Train a small network whose batch and weights are sharded over every device.

On one machine:

    python examples/sharded_training.py

On several, start it once on each, with that machine's own `--process-id`:

    python examples/sharded_training.py --coordinator HOST:PORT --processes 2 --process-id 0

With `--save DIR --resume DIR`, a job that was killed goes on from its latest checkpoint.

Without accelerators, `XLA_FLAGS=--xla_force_host_platform_device_count=4` makes four CPU devices.
"""

import argparse
import contextlib

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import compat

FEATURES, WIDTH, BATCH_PER_DEVICE = 8, 32, 16


class Network(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(FEATURES, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.down = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.relu(self.norm(self.up(x))))[:, 0]


def create():
    model = Network(nnx.Rngs(0))
    return model, compat.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)


def spec_for(path, variable):
    """Split the hidden axis of both kernels. The optimizer's paths end as the model's do."""
    specs = {("up", "kernel"): P(None, "model"), ("down", "kernel"): P("model", None)}
    return specs.get(path[-2:], P())


@compat.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, x, y):
    loss, grads = compat.value_and_grad(lambda m: ((m(x) - y) ** 2).mean(), wrt=nnx.Param)(model)
    optimizer.update(model, grads)
    return loss


def batch(step, mesh):
    """Every process draws the same batch, and keeps the rows that its own devices hold."""
    x = np.random.default_rng(step).normal(size=(BATCH_PER_DEVICE * mesh.size, FEATURES))
    rows = NamedSharding(mesh, P("data"))
    arrays = x.astype(np.float32), np.sin(x[:, 0] + x[:, 1]).astype(np.float32)
    return [jax.make_array_from_callback(a.shape, rows, a.__getitem__) for a in arrays]


def start(mesh, resume):
    """A new run, or the latest step in `resume`, read straight onto the devices."""
    shardings = compat.prefix(
        compat.eval_shape(create), lambda *leaf: NamedSharding(mesh, spec_for(*leaf))
    )
    create_sharded = compat.jit(create, out_shardings=shardings)
    if resume:
        with compat.CheckpointManager(resume) as manager:
            if manager.latest_step() is not None:
                model, optimizer = compat.eval_shape(create_sharded)
                manager.restore({"model": model, "optimizer": optimizer})
                return model, optimizer
        print(f"{resume} has no checkpoint, so this is a new run")
    return create_sharded()


def train(steps, resume, save):
    devices = np.array(jax.devices())
    mesh = Mesh(devices.reshape(-1, 1 if devices.size % 2 else 2), ("data", "model"))
    model, optimizer = start(mesh, resume)
    print(f"processes: {jax.process_count()}, mesh: {dict(mesh.shape)}")
    saving = compat.CheckpointManager(save, max_to_keep=2) if save else contextlib.nullcontext()
    with saving as manager:
        for step in range(int(optimizer.step[...]), steps):
            loss = train_step(model, optimizer, *batch(step, mesh))
            print(f"step {step}: loss {float(loss):.6f}")
            if manager:
                manager.save(step, {"model": model, "optimizer": optimizer})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--resume", metavar="DIR", help="start from the latest step in it")
    parser.add_argument("--save", metavar="DIR", help="keep the two latest steps in it")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, help="how many processes take part")
    parser.add_argument("--process-id", type=int, help="this one's number, from 0")
    args = parser.parse_args()
    cluster = args.coordinator, args.processes, args.process_id
    if cluster.count(None) not in (0, 3):
        parser.error("--coordinator, --processes and --process-id go together")
    if args.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")  # only CPUs need it
        jax.distributed.initialize(
            *cluster,
            coordinator_bind_address=args.coordinator,
            local_device_ids=[],  # no restriction; with all four given, JAX looks for no cluster
        )
    train(args.steps, args.resume, args.save)


if __name__ == "__main__":
    main()
