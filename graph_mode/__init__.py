"""Graph mode: shared references, structure updates and filters as prefixes. Use it via `compat`."""
