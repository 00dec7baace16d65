"""Signals for a key, in a sandbox."""
