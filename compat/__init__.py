"""One API for Flax NNX transforms, in graph mode and in tree mode."""
