"""The commands for the state of keys."""
