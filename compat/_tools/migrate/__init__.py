"""`compat migrate`. LibCST finds what to change, and text edits change only that."""
