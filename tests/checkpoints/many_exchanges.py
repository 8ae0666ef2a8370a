"""One of two processes that exchange values of many lengths, without a pause: `PORT NUMBER`."""

import sys

import jax

from compat._checkpoints.storage import processes

address, me = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, me, coordinator_bind_address=address, local_device_ids=[])
for count in range(1000):
    texts = ["a" * (count % 20), "b"]
    assert processes.gather(texts[me]) == texts
print("done")
