"""The agent types, each ordinary async code over the journal."""
