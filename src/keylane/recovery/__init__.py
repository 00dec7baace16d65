"""`keylane recover`: makes PostgreSQL and Kafka agree again after a restore or a loss."""
