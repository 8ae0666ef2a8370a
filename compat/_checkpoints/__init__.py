"""Saving state with Orbax, and restoring it from the layout of any Flax release."""
