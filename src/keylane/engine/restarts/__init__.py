"""A run that makes way for a newer event: when it does, and what its successor is given."""
