"""The formats of records on users' topics, to and from JSON."""
