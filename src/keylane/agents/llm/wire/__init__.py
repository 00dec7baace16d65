"""Requests and replies in the form that each provider's API has, by way of pydantic-ai."""
