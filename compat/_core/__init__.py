"""The machinery that all transforms share."""
