"""What an operator sees of connectors, and does to them."""
