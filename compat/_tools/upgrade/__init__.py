"""`compat upgrade`: propose simple conversions, and prove them by running the program."""
