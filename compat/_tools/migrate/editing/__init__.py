"""Changes to the text of one module."""
