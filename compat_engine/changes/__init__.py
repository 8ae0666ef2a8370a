"""Finding what a function did to its arguments, and doing that to the caller's objects."""
