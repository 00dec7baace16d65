"""The tools of MCP servers. Only `connections` imports the SDK, which is slow to load."""
