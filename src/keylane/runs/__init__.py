"""Executing a run: the worker, the journal, effects, waits and artifacts."""
