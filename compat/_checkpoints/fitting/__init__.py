"""Which stored value goes to which part of a target, and the report of that."""
