"""Clearing failures: acknowledging them, and resolving them by their linked runs."""
