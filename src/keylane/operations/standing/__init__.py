"""How a run stands: why it waits, what it was asked to do, and what came of that."""
