"""PostgreSQL: migrations and every SQL statement."""
