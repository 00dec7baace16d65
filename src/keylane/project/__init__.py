"""The user's folder, as validated agents, tools and connectors."""
