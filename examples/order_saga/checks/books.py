from typing import Any


def agree(output: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """So that a night on which the books differ is not green."""
    unshipped, unpaid = output["not_shipped"], output["not_paid"]
    evidence = f"{len(unshipped)} payments have no parcel, and {len(unpaid)} parcels no payment"
    return {"passed": not (unshipped or unpaid), "evidence": evidence}
