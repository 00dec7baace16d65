"""The agents under test. The project is written from this table, and the checker holds it to it."""

from typing import NamedTuple

LEASE_SECONDS = 3
MAX_ABANDONED_THREADS = 6


class Agent(NamedTuple):
    rule: str
    steps: tuple[str, ...]  # the destination's tools, each named after what it declares
    slots: int
    keys: int
    share: int  # of a hundred events
    checked: bool = False  # whether it has a deliverable check


class Poison(NamedTuple):
    """It has an agent of its own, whose tool or workflow has its name."""

    status: str
    words: tuple[str, ...] = ()  # in its error, or else in its quarantine's reason and stack
    fatal: bool = False  # it ends its process, so it is quarantined, and the operator aborts it
    step: str | None = "read_only"  # what the next event of its key does, if there is one
    attempts: int = 5


POISONS = {
    "exits": Poison("failed", ("SystemExit",)),
    "spins": Poison("failed", ("did not yield",)),
    "gathers": Poison("failed", ("the line dropped",), step="undeclared"),
    "reports": Poison("completed"),
    "hangs": Poison("failed", ("took longer than",), step=None, attempts=10),
    "segfaults": Poison("cancelled", ("SIGSEGV", "in segfaults"), fatal=True),
    "backtracks": Poison("cancelled", ("froze", "in backtracks"), fatal=True),
    "isolated": Poison("failed", ("SIGSEGV",), attempts=2),
}
EVERY_KIND = ("read_only", "idempotent", "reconciled", "undeclared")
AGENTS = {
    "queue": Agent("queue", ("idempotent",), slots=300, keys=1000, share=40),
    "narrow": Agent("queue", ("undeclared",), slots=6, keys=40, share=2),
    "steps": Agent("queue", EVERY_KIND, slots=100, keys=300, share=8, checked=True),
    "drop": Agent("drop", ("undeclared",), slots=100, keys=200, share=25),
    "coalesce": Agent("coalesce", ("reconciled",), slots=100, keys=200, share=25),
} | {
    name: Agent("queue", (poison.step,), slots=10, keys=0, share=0)
    for name, poison in POISONS.items()
}
NEW_NAMES = {name: f"new-{name}" for name in AGENTS}  # after the `rename` fault
ORIGINALS = {new: name for name, new in NEW_NAMES.items()}
