"""A folder with a file for each parcel stands for the warehouse."""

import json
import os
from pathlib import Path
from typing import Any

from keylane import tool


def parcels() -> Path:
    return Path(os.environ.get("SHOP_FOLDER", "."), "parcels")


@tool(idempotent=True)
def ship(order: str, payment_id: str, cents: int, context: dict[str, Any]) -> str:
    parcel: str = context["operation_id"]
    parcels().mkdir(exist_ok=True)
    draft = parcels() / f"{parcel}.draft"
    draft.write_text(json.dumps({"order": order, "payment_id": payment_id, "cents": cents}))
    draft.replace(draft.with_suffix(".json"))
    return parcel
