"""Runs that a run asks for: their commands, its links to them, and their answers."""
