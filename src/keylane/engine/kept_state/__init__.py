"""The state of a key, on its way from the store and back."""
