"""Runs of the program, each in a process of its own and on source that is not on disk."""
