"""What keeps the cost of a step, or of a wake, from growing with a run's other steps."""
