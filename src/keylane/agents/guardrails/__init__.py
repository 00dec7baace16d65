"""Checks on what goes into an agent, and on what comes out of it."""
