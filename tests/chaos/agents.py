"""The agents under test. The project is written from this table, and the checker holds it to it."""

from typing import NamedTuple


class Agent(NamedTuple):
    rule: str
    steps: tuple[str, ...]  # the destination's tools, each named after what it declares
    slots: int
    keys: int
    share: int  # of a hundred events
    checked: bool = False  # whether it has a deliverable check


EVERY_KIND = ("read_only", "idempotent", "reconciled", "undeclared")
AGENTS = {
    "queue": Agent("queue", ("idempotent",), slots=300, keys=1000, share=40),
    "narrow": Agent("queue", ("undeclared",), slots=6, keys=40, share=2),
    "steps": Agent("queue", EVERY_KIND, slots=100, keys=300, share=8, checked=True),
    "drop": Agent("drop", ("undeclared",), slots=100, keys=200, share=25),
    "coalesce": Agent("coalesce", ("reconciled",), slots=100, keys=200, share=25),
}
NEW_NAMES = {name: f"new-{name}" for name in AGENTS}  # after the `rename` fault
ORIGINALS = {new: name for name, new in NEW_NAMES.items()}
