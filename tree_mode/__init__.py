"""Tree mode: no aliases, no structure updates, plain prefix trees. Use it via `compat`."""
