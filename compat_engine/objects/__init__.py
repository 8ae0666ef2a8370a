"""Taking objects apart into a layout and leaves, and making them again."""
