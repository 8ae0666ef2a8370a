"""The model and its steps."""
