"""Embedded Kafka and PostgreSQL."""
