"""Dead letters: their index, their marks, and what an operator does with them."""
