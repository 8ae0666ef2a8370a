"""For `cond`, `switch`, the loops and `scan`: code that runs perhaps, or many times."""
