"""The router role: events in from users' topics, and results out to them."""
