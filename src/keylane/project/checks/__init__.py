"""Checks of an agent's fields against each other."""
