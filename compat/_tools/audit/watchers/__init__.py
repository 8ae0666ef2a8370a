"""What watches the running program. These modules import JAX."""
