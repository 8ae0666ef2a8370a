"""What a call of a transform or graph function shows."""
