"""Child runs in a sandbox: their table, their lanes, and who goes on next."""
