"""Signals for a key, as a run takes them."""
