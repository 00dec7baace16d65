"""A check looks at the world, not at what the agent says it did."""

from pathlib import Path
from typing import Any

WORLD = Path(__file__).parent.parent / "world"


def booked(output: str, context: dict[str, Any]) -> bool:
    event = context["payload"]
    return f"{event['order']} {event['status']}" in (WORLD / "ledger.txt").read_text().splitlines()


def published(output: str, context: dict[str, Any]) -> bool:
    event = context["payload"]
    return bool((WORLD / f"{event['order']}.page").read_text() == event["status"])
