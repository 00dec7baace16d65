"""LLM agents. Only `wire` imports pydantic-ai, which takes seconds to load."""
