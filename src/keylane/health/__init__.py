"""Receipts in, verdicts out."""
