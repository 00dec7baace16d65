"""Executes one run against its journal, for a worker or for the sandbox."""
