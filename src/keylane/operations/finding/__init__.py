"""Finding runs by a filter, and failures by their cause."""
