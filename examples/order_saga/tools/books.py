"""`statement.csv`, with the columns `payment_id` and `cents`, stands for the payment provider."""

import csv
import json
from typing import Any

from tools.warehouse import parcels

from keylane import tool


@tool(read_only=True)
def compare(payload: dict[str, Any]) -> dict[str, Any]:
    with parcels().with_name("statement.csv").open(encoding="utf-8-sig", newline="") as file:
        paid = {(row["payment_id"], int(row["cents"])) for row in csv.DictReader(file)}
    sent = (json.loads(path.read_text()) for path in parcels().glob("*.json"))
    shipped = {(each["payment_id"], each["cents"]) for each in sent}
    return {
        "night": payload["triggered_at"],
        "not_shipped": sorted(payment for payment, _ in paid - shipped),
        "not_paid": sorted(payment for payment, _ in shipped - paid),
    }
