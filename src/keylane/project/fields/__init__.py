"""The larger sections of an agent file, and what all sections are made of."""
