"""`trigger_agent` and `trigger_agent_at`, as a model calls them and as users' code does."""
