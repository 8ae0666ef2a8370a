"""`compat migrate`. `ast` finds what to change, and edits of the text change only that."""
