"""PostgreSQL: migrations, functions and every SQL statement."""
