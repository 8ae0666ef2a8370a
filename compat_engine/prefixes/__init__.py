"""Reading options such as `in_axes`, and spreading them over a layout."""
