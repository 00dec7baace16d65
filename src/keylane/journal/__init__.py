"""A run's record: its format, its fold, and what is stored with it. Nothing here does I/O."""
