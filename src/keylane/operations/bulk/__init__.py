"""Acting on every run that a filter finds."""
