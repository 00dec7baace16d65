"""The outcome of a guardrail's step. This is a stored format."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from keylane.journal.record import Record
from keylane.journal.redactions import KIND

BLOCKED_BY = "blocked_by_guardrail"  # in a run's context, and in its result's


class Finding(Struct, frozen=True, omit_defaults=True):
    """It holds the action that follows, so a replay does the same whatever the rules have become.

    One that blocks is never so large as to be an artifact.
    """

    guardrail: str
    direction: Literal["input", "output"]
    outcome: Literal["passed", "warned", "redacted", "blocked"] = "passed"
    reason: str | None = None  # in Keylane's own words, which never quote what was checked
    message: str | None = None  # if it blocks, the run's response
    details: Any = None  # a custom guardrail's
    fail_run: bool = False
    run_after: bool = False
    removed: dict[str, str] = {}  # each text that it has redacted, with its placeholder
    value: Any = None  # what is left then


def block_of(record: Record) -> Finding | None:
    """What has blocked the run, if anything has."""
    for step in reversed(record.steps):
        if step.asked.kind == KIND and step.finished and not step.finished.failure:
            try:
                finding = msgspec.json.decode(step.finished.result.json, type=Finding)
            except msgspec.ValidationError:  # it is an artifact
                continue
            if finding.outcome == "blocked":
                return finding
    return None
