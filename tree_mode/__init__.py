"""Objects to flat arrays and back, and the backend that allows no aliases. Use it via `compat`."""
