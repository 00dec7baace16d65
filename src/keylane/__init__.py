"""Keylane runs agents and plain functions on Kafka events."""
