"""What all modes share: objects to flat arrays and back. It knows no mode. Use it via `compat`."""
