"""Erasing what is stored of one person."""
