"""The child processes in which users' code runs, and what they say to their parents."""
