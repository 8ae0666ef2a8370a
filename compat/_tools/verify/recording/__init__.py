"""Turning a run into events, and keeping those in a file."""
