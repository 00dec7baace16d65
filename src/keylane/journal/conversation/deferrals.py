"""Calls that are put off until they are approved, while their conversation goes on.

The structs are stored formats.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from keylane.journal import entries as e
from keylane.journal.record import Record
from keylane.messages.conversations import ToolUse

DEFERRAL = "deferral"  # the kind of step that puts a call off, or finds that it has been
DECISION = "decision"  # a linked run's first step, which takes the call over
APPROVED = "approved"  # its step that stands for a reply of the model's, with that call
AWAITS_APPROVAL = "awaits_approval"  # in a run's context, and in its result's

Standing = Literal["asked", "joined", "approved", "followed", "rejected", "expired"]

_PENDING = (
    "The call has not been made yet: it awaits a person's approval. You will be told of the "
    "decision later, and it will be made for you if it is approved. Do not repeat it. Say that it "
    "awaits approval, and not that it is done."
)
TOLD: dict[Standing, str] = {
    "asked": _PENDING,
    "joined": f"This very call was asked for before. {_PENDING}",
    "approved": (
        "This very call was asked for before, and has just been approved. It is about to be made "
        "for you, and you will be told its result. Do not repeat it, or say that it is done."
    ),
    "followed": (
        "The call was not made again. This very call was approved before, and an approval is good "
        "for one call."
    ),
    "rejected": "The call was not made. Its approval has been rejected. Do not repeat it.",
    "expired": "The call was not made. Nobody approved it in time. Do not repeat it.",
}


class Deferred(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a linked run needs to make the call."""

    v: Literal[1]
    said: ToolUse  # as the model made it
    tool: str
    arguments: str  # their JSON, as the `before` hook left them
    schema: str  # a digest of the tool's
    wording: str  # stands for the defaults that were shown
    context: dict[str, Any]
    removed: dict[str, str] = {}  # by the input guardrails
    signed: bool = False  # the model signs its reasoning, and wants that with a turn's calls
    session: tuple[str, str] | None = None  # the scope and the id of a shared one


class Deferral(Struct, frozen=True, omit_defaults=True):
    """The outcome of a `DEFERRAL` step, unless the call may be made at once."""

    standing: Standing
    token: str
    call: e.Stored | None = None  # a `Deferred`, if this step has asked
    unannounced: tuple[int | None, str | None] | None = None  # a deadline and an owner to notify


class Known(NamedTuple):
    """An approval of some call."""

    token: str
    decision: str | None
    linked_run: str | None
    linked_run_ended: bool


def covering(approvals: Iterable[Known], since: str, decided: str | None) -> Deferral | None:
    """The approval that speaks for the same call in a run, if there is one.

    One does until its linked run has ended. After that it still does for the work that began with
    the run `since`: a retry, or a linked run, which has the token that was `decided`.
    """
    for token, decision, linked_run, ended in approvals:
        outcome = msgspec.json.decode(decision, type=e.Decision).outcome if decision else None
        if outcome is None:
            return Deferral("joined", token)
        recent = not ended or (linked_run or "") >= since
        if outcome == "approved" and recent:
            return Deferral("followed" if ended or token == decided else "approved", token)
        if (outcome == "rejected" or outcome == "expired") and recent and (decided or not ended):
            return Deferral(outcome, token)
    return None


def outcome_of(step: e.StepState | None) -> Deferral | None:
    if step and step.finished:
        with suppress(msgspec.ValidationError):  # it is null, or a migration's
            return msgspec.json.decode(step.finished.result.json, type=Deferral)
    return None


def as_shown(asked: e.Asked, result: Any) -> Any:
    """A step's result without a stored call, whose secrets are in forms that masking would miss."""
    if asked.kind not in (DEFERRAL, DECISION) or not isinstance(result, dict):
        return result
    return {name: result[name] for name in ("standing", "token", "tool") if name in result}


def awaits_approval(record: Record) -> bool:
    """Whether its model was told of a call that is still to be made."""
    outcomes = (outcome_of(step) for step in record.steps if step.asked.kind == DEFERRAL)
    return any(each and each.standing in ("asked", "joined", "approved") for each in outcomes)


def unannounced(attempts: Sequence[Record], token: str) -> e.Opened | None:
    """That approval, if these runs opened it, and called `notify` less often than they asked."""
    waits = {name: it.opened for record in attempts for name, it in record.waits.items()}
    notices = (it for record in attempts for it in record.steps if it.asked.kind == "notify")
    sent = sum(bool(it.attempts or (it.finished and not it.finished.failure)) for it in notices)
    return waits.get(token) if sum(it.kind == "approval" for it in waits.values()) > sent else None


def stored_call(rows: Sequence[e.Row], token: str) -> e.Stored | None:
    """From the entries themselves, since a replan drops the steps."""
    step = None
    for entry in (it for row in rows if isinstance(row, e.Checkpoint) for it in row.entries):
        if isinstance(entry, e.Opened) and entry.token == token:
            step = entry.step
        elif isinstance(entry, e.Finished) and entry.step == step:
            return msgspec.json.decode(entry.result.json, type=Deferral).call
    return None
