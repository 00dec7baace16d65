"""Calling users' functions, so that none can stall or end the worker."""
