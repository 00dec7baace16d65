"""The built-in tools that are plain functions."""
