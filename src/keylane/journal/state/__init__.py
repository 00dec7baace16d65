"""The state of a key, as a journal holds it: its stored form, and the changes made to that."""
