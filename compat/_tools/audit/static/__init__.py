"""What the audit reads from the source, once the program has ended."""
