"""Directories that are safe against a kill, another job and other processes."""
