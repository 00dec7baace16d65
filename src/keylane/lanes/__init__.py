"""Keys, and the scheduler that keeps one run going for each."""
