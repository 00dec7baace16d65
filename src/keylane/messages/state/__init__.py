"""The state of keys, as the commands and the API show it."""
