"""Schedules: sending their ticks, and telling of those that have had no run."""
