"""The program's source, in memory: who calls what, and changes that span files."""
