"""Signals for a key: storing, sending, listing, expiring and erasing them."""
