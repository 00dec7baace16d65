"""The demo's world is a folder of files."""

import time
from pathlib import Path
from typing import Any

from keylane import tool

WORLD = Path(__file__).parent.parent / "world"


def book(payload: dict[str, Any]) -> str:
    time.sleep(0.1)
    # The fault that the check catches: a refund is reported as booked, and never written.
    if payload["status"] != "refunded":
        with (WORLD / "ledger.txt").open("a") as ledger:
            ledger.write(f"{payload['order']} {payload['status']}\n")
    return "booked"


def greet(payload: dict[str, Any]) -> str:
    time.sleep(1)
    (WORLD / f"{payload['order']}.mail").write_text("Thank you for your order.")
    return "sent"


@tool(idempotent=True)
def publish(payload: dict[str, Any]) -> str:
    time.sleep(1)
    (WORLD / f"{payload['order']}.page").write_text(payload["status"])
    return "published"


@tool(idempotent=True)
def notify(payload: dict[str, Any]) -> str:
    news = f"{payload['order']}: {', '.join(event['status'] for event in payload['_events'])}"
    (WORLD / f"{payload['order']}.text").write_text(news)
    return news
