"""Each transform, written once for all modes."""
