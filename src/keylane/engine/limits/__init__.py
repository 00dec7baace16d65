"""Rate limits, as a step meets them."""
