"""The keylane command."""
