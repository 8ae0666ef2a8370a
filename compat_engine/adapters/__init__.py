"""What differs between the releases of Flax and of JAX."""
