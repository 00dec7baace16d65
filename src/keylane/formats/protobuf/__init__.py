"""Protobuf, to and from JSON, with no generated classes."""
