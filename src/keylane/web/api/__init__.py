"""The JSON API. Its routes call the same operations as the commands."""
