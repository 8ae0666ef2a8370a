"""For `vmap`, `pmap`, `scan` and `shard_map`: axes, and the prefix of each output."""
