"""`compat record` and `compat verify`."""
