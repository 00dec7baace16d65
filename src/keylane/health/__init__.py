"""Health, judged from receipts alone."""
