"""One call of a transform: the front door, the boundary, and the function behind them."""
