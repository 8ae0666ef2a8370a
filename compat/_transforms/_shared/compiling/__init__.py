"""For `jit` and `pmap`: donation, output options, and the stages ahead of time."""
