"""What housekeeping does for child runs."""
