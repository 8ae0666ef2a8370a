"""Classes that differ between Flax releases, in one form for all of them."""
