"""Avro, to and from JSON."""
