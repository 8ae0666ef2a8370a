"""The switches, and the choice of a backend. Only `choice` imports JAX."""
