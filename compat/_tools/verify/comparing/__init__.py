"""Judging the events of a run against the recorded ones."""
