"""The kinds of file that are written and read."""
