"""Probes, metrics, the API and the dashboard."""
