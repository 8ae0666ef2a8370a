"""The fast path: recognising a known layout without walking the objects."""
