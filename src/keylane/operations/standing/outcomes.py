"""What came of an action, after a short wait for it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from msgspec import structs

from keylane.errors import Conflict, NotFound, Unreachable
from keylane.messages.results import ENDED
from keylane.messages.run_change import Outcome, RunChange
from keylane.operations.pending_finishes import visible_state
from keylane.operations.queries import from_text
from keylane.operations.runs import StoredRun, find
from keylane.operations.standing.holds import read_room, waiting_of
from keylane.operations.standing.requests import pending_request, quoted, rechecked
from keylane.store.database import Database

WAIT_SECONDS = 5
FOLLOW_SECONDS = 1  # for a run that is under way again, in case it ends or stops at once

Connect = Callable[[], AbstractContextManager[Database]]

_NOT_YET = {
    "cancel": "The run is not cancelled yet",
    "force_cancel": "The run has not ended yet",
    "recover": "The run is not recovered yet",
    "recheck": "The check has not answered yet",
    "migrate": "The run is not migrated yet",
    "replan": "The run has not started over yet",
}
_DONE = {
    "recover": "The run was resumed from its record",
    "migrate": "The run carries on under the new definition",
    "replan": "The run started over from its input",
}
_OK: dict[Outcome, bool | None] = {
    "pending": None,
    "failed": False,
    "quarantined": False,
    "check_failed": False,
    "not_checked": False,
}


class _Found(NamedTuple):
    outcome: Outcome
    message: str
    patience: float = 0  # how much longer it is worth looking
    as_asked: bool = True


def await_outcomes(
    connect: Connect, action: str, changes: list[RunChange], seconds: float = WAIT_SECONDS
) -> list[RunChange]:
    """The changes with their outcomes. It has a connection only while it looks."""
    deadline = time.monotonic() + seconds
    unseen = "The request is stored, but the run could not be read to see what came of it."
    told = [structs.replace(change, outcome="pending", message=unseen) for change in changes]
    until, pause = dict.fromkeys(range(len(told)), deadline), 0.03
    while until:
        with suppress(Unreachable), connect() as db:  # the action was taken all the same
            for place in until:
                with suppress(Conflict):
                    told[place], patience = _look(db, action, told[place])
                    until[place] = min(until[place], time.monotonic() + patience)
        until = {place: end for place, end in until.items() if end > time.monotonic()}
        if until:
            time.sleep(pause)
            pause = min(pause * 1.5, 0.4)
    return told


def _look(db: Database, action: str, change: RunChange) -> tuple[RunChange, float]:
    try:
        run = find(db, change.run_id)
    except NotFound:
        if not change.retry_of:
            return change, 0
        message = f"{_linked(action, change.run_id)}, which Kafka has not delivered yet."
        return structs.replace(change, message=message), float("inf")
    status = visible_state(db, run)[0]
    if status not in ENDED and (run.record.ended or run.record.dismissed):
        ending = "The run is ending, and holds its key until Kafka has heard of that"
        found = _Found("pending", ending, FOLLOW_SECONDS)
    else:
        found = _outcome(db, action, run)
    told = structs.replace(
        change,
        status=status,
        cancel_requested=change.cancel_requested and status not in ENDED,
        outcome=found.outcome,
        ok=found.as_asked and _OK.get(found.outcome, True),
        message=f"{found.message.rstrip('.')}.",
    )
    return told, found.patience


def _outcome(db: Database, action: str, run: StoredRun) -> _Found:
    agent = run.record.event.agent
    if action in _NOT_YET and (pending := pending_request(db, run)):
        patience = float("inf") if read_room(db, agent).workers else 0
        return _Found("pending", f"{_NOT_YET[pending.action]}: {pending.message}", patience)
    if action == "recheck":
        return _checked(run)
    if action in ("cancel", "force_cancel", "abort"):
        return _cancelled(run)
    if action in _DONE and run.row.quarantine:
        return _Found("quarantined", f"The run is quarantined again: {_reasons(run)}")
    found = _went_on(db, run)
    done = f"{_DONE[action]}. It" if action in _DONE else f"{_linked(action, run.run_id)}, which"
    return found._replace(message=f"{done} {found.message}")


def _linked(action: str, run_id: str) -> str:
    return f"{'Reopened' if action == 'reopen' else 'Retried'} as run {run_id}"


def _checked(run: StoredRun) -> _Found:
    if answer := rechecked(run):
        return _Found(answer.outcome, answer.message)
    return _Found("not_checked", "The check was lost with its worker. Ask for it again")


def _cancelled(run: StoredRun) -> _Found:
    ended = run.record.ended
    if run.row.quarantine:
        why = _reasons(run)
        return _Found("quarantined", f"The run was quarantined before its handlers ran: {why}")
    if ended and ended.status != "cancelled":
        message = f"The run {ended.status} before the cancel reached it"
        return _Found(ended.status, message, as_asked=False)
    if ended and ended.error:
        message = f"The run is cancelled, but not all of its work was undone{quoted(ended.error)}"
        return _Found("cancelled", message, as_asked=False)
    unknown = [call.asked.name for call in run.record.writes() if call.effect == "unknown"]
    doubt = f". Whether its write {unknown[0]} took effect is unknown" if unknown else ""
    return _Found("cancelled", f"The run is cancelled{doubt}")


def _went_on(db: Database, run: StoredRun) -> _Found:
    """Its message follows the word for the run."""
    record, row = run.record, run.row
    if record.dismissed:
        return _Found("cancelled", "was dropped or replaced, as its key was taken", as_asked=False)
    if ended := record.ended:
        if ended.status == "completed" and record.check_failed:
            return _Found("check_failed", "completed, but its check failed")
        words = {"completed": "has completed", "failed": "failed", "cancelled": "was cancelled"}
        message = f"{words[ended.status]}{quoted(ended.error)}"
        return _Found(ended.status, message, as_asked=ended.status == "completed")
    if row.quarantine:
        return _Found("quarantined", f"is quarantined: {_reasons(run)}")
    waiting = waiting_of(db, run, read_room(db, record.event.agent))
    if row.started_at is None:
        patience = 0 if {"pause", "no_worker"} & {*waiting.holds} else float("inf")
        return _Found("pending", f"has not started: {waiting.words}", patience)
    if waiting.causes and row.state != "waiting":
        return _Found("going_on", f"waits, because {waiting.words}", FOLLOW_SECONDS)
    if row.state == "waiting":
        return _Found("going_on", f"waits for {_awaited(run)}")
    return _Found("going_on", "is running", FOLLOW_SECONDS)


def _awaited(run: StoredRun) -> str:
    for wait in run.record.open_waits():
        name = run.record.steps[wait.step].asked.name
        if wait.limit:
            return wait.limit
        if wait.kind == "child":
            return f"its child run of {name}"
        if wait.kind in ("effect", "settle"):
            return f"word on whether its write {name} took effect"
        if wait.kind in ("approval", "signal"):
            return f"the signal {name}" if wait.kind == "signal" else "an approval"
    return "a timer"


def _reasons(run: StoredRun) -> str:
    return quoted("; ".join(from_text(run.row.quarantine))).removeprefix(": ")
