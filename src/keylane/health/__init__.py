"""Health, judged from receipts alone."""

from keylane.messages.verdicts import NEEDS_PERSON

__all__ = ["NEEDS_PERSON"]
