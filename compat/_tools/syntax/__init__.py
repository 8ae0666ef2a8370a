"""Reading source, for `audit` and `migrate` alike."""
