"""A conversation as journals and sessions hold it."""
