"""Running each of JAX's programs again with nudged numbers, to see how far rounding moves them."""
