"""Finding files, and reading and writing their code."""
