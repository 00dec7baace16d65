"""Whether an environment's topics and its schema belong together."""
