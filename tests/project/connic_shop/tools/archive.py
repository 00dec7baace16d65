def old_loans(member: str) -> list:
    """List the loans of earlier years."""
    return []
