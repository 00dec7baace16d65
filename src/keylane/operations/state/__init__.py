"""What an operator does with the state of keys."""
