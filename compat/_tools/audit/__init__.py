"""`compat audit`: watch a program run, then tie what it did to its source."""
