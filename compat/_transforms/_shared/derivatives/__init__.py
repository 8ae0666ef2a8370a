"""For the gradients, the Jacobians, `jvp`, `vjp` and the custom rules."""
