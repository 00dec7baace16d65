"""LLM agents. Only `client` imports pydantic-ai, which takes seconds to load."""
