"""One of two processes that save and restore together: `PORT NUMBER FOLDER`."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import compat

address, me, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), Path(sys.argv[3])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, me, coordinator_bind_address=address, local_device_ids=[])
rows = NamedSharding(Mesh(np.array(jax.devices()), ("all",)), P("all"))


def run(seed):
    whole = np.random.default_rng(seed).integers(0, 256, (4, 4096), np.uint8)
    weight = jax.make_array_from_callback(whole.shape, rows, whole.__getitem__)
    return {
        "w": weight,
        "local": jax.numpy.full(2, seed),
        "losses": [0.5] * seed,
        "name": str(seed),
    }


def contents(run):
    return (
        [shard.data.tolist() for shard in run["w"].addressable_shards],
        run["local"].tolist(),
        run["losses"],
        run["name"],
    )


def refusal(phrase):
    return pytest.raises(compat.CheckpointError, match=phrase)


path, target = folder / "a", run(0)
compat.save(path, run(1))
with refusal("overwrite=True"):
    compat.save(path, run(2))
with refusal("differ between the processes.*\n  name\n"):
    compat.save(path, run(2) | {"name": str(me)}, overwrite=True)
with refusal("cannot be saved"):
    compat.save(path, run(2) | {"name": object() if me else ""}, overwrite=True)
compat.save(path, run(2), overwrite=True)
compat.restore(path, target)
assert contents(target) == contents(run(2))

with compat.CheckpointManager(folder / "steps", max_to_keep=1) as manager:
    for step in (3, 4):
        manager.save(step, run(step))
    with refusal("already has step 4"):
        manager.save(4, run(5), force=True)
    manager.restore(target)
    assert contents(target) == contents(run(4)) and manager.all_steps() == [4]

if me:
    file = max((path / "ocdbt.process_1/d").iterdir(), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)
multihost_utils.sync_global_devices("flipped")
with refusal("damaged"):
    compat.restore(path, target)
assert contents(target) == contents(run(4))
print("done")
