"""The command line. Importing any of its modules must not import JAX or Flax."""
