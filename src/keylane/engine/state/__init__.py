"""The state of a key, while a run has it."""
