"""A file for each transform, named after it and written once for all modes."""
