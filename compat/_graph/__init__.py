"""The graph functions: taking objects apart, writing to them, and visiting them."""
