"""The services that copy between Kafka and PostgreSQL."""
