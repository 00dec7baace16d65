def late_fee(payload: dict) -> dict:
    """Charge a quarter for each day."""
    return {"fee": payload["days"] / 4}


def waive(amount: float, reason: str | None = None) -> dict:
    """Waive a fee."""
    return {"waived": amount}


def erase() -> str:
    """Erase every fee."""
    return "erased"
