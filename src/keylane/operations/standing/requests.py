"""What operators have asked of a run, and what a request still waits for."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from keylane.clock import SECOND, to_datetime
from keylane.errors import Conflict, NotFound
from keylane.journal import entries as e
from keylane.messages.standing import Controls, PendingRequest, Rechecked
from keylane.operations.queries import now, rows_of
from keylane.operations.runs import StoredRun, find
from keylane.operations.standing.holds import read_room, waiting_of
from keylane.store.database import Database

# Those that a worker carries out. The others end the run or link it, and cannot be taken twice.
ACTIONS = ["cancel", "migrate", "recheck", "recover", "replan"]
_NOTES = [f'{{"type" : "note", %"action" : "{action}"%' for action in ACTIONS]  # as `note()` has it
LOST_CHECK_SECONDS = 300  # a check is not taken over from a worker that dies
MAX_QUOTED = 300


def actions_on(run: StoredRun) -> list[e.Note]:
    return [row for row in run.journal if isinstance(row, e.Note) and row.action in ACTIONS]


def count_actions(db: Database, run_ids: list[str]) -> dict[str, int]:
    return {row.run_id: row.actions for row in _read(db, run_ids)}


def read_controls(db: Database, run_ids: list[str]) -> dict[str, Controls]:
    """A journal is read only where a request may be pending."""
    found = {}
    for row in _read(db, run_ids):
        found[row.run_id] = Controls(row.actions)
        if row.actions and row.status not in ("quarantined", "failed", "cancelled"):
            with suppress(Conflict, NotFound):
                found[row.run_id] = controls_of(db, find(db, row.run_id))
    return found


def _read(db: Database, run_ids: list[str]) -> list[Any]:
    return rows_of(db, "read_controls", ids=run_ids, notes=_NOTES)


def controls_of(db: Database, run: StoredRun) -> Controls:
    answer = rechecked(run)
    cleared = bool(answer and answer.outcome == "check_passed" and not run.record.check_failed)
    return Controls(len(actions_on(run)), cleared, answer, pending_request(db, run))


def rechecked(run: StoredRun) -> Rechecked | None:
    answer = None
    for each in _newest_first(run):
        action = each.action if isinstance(each, e.Note) else None
        if action == "recheck":
            return answer
        if isinstance(each, e.Delivered):
            answer = answer or _answer(run, each)
        elif isinstance(each, e.Note) and action == "not_checked" and not answer:
            why = "its agent has no deliverable check, or its output is no longer stored"
            answer = Rechecked(
                "not_checked", to_datetime(each.at), f"The run was not checked: {why}"
            )
    return None


def _answer(run: StoredRun, check: e.Delivered) -> Rechecked:
    at, evidence = to_datetime(check.at), quoted(check.evidence)
    if not check.answered:
        return Rechecked("not_checked", at, f"The check did not answer{evidence}")
    if check.confidence is not None:
        evidence = f", by a model's judgement{evidence}"
    if check.passed:
        return Rechecked("check_passed", at, f"The check passed{evidence}")
    earlier = (it for it in _newest_first(run) if isinstance(it, e.Delivered) and it is not check)
    again = " again" if (before := next(earlier, None)) and not before.passed else ""
    return Rechecked("check_failed", at, f"The check failed{again}{evidence}")


def quoted(text: str | None) -> str:
    return f": {text[:MAX_QUOTED]}{'…' * (len(text) > MAX_QUOTED)}" if text else ""


def _newest_first(run: StoredRun) -> Iterator[e.Row | e.Entry]:
    for row in reversed(run.journal):
        yield from reversed(row.entries) if isinstance(row, e.Checkpoint) else [row]


def pending_request(db: Database, run: StoredRun) -> PendingRequest | None:
    if not (note := _unanswered(run)):
        return None
    room = read_room(db, run.record.event.agent)
    if note.action != "recheck":
        why = waiting_of(db, run, room).words or _busy_with(run)
    elif run.row.recheck_waits:
        why = "no worker has taken it up yet" if room.workers else "no worker is alive"
    elif room.workers and now(db) < note.at + LOST_CHECK_SECONDS * SECOND:
        why = "the check is still running"
    else:
        return None
    action: Any = "force_cancel" if note.action == "cancel" and run.record.forced else note.action
    return PendingRequest(action, note.detail.get("by"), to_datetime(note.at), why)


def _unanswered(run: StoredRun) -> e.Note | None:
    record, row = run.record, run.row
    latest = {note.action: note for note in actions_on(run)}
    if record.ended or record.dismissed:
        return None if rechecked(run) else latest.get("recheck")
    if row.quarantine:
        return None
    # A claim clears the request. A run that suspends itself has nothing left to cut off.
    recovering = row.request == "recover" and row.state != "waiting"
    return record.cancel or record.choice or (latest.get("recover") if recovering else None)


def _busy_with(run: StoredRun) -> str:
    record = run.record
    steps = [step for step in record.steps if not step.finished]
    writes = [step.asked.name for step in steps if step.effect in ("attempted", "unknown")]
    if writes and run.row.owner is not None:
        return (
            f"its write {writes[0]} is still going on, and keeps the key until it returns or its "
            "worker is stopped"
        )
    if run.row.state == "lingering":
        return "a call that was cut off has not returned yet"
    if writes:
        return f"it waits to learn whether its write {writes[0]} took effect"
    if record.cancelling and record.cancelling.stage != "stopping" and not record.forced:
        at = f", and are at {steps[0].asked.name or steps[0].asked.kind}" if steps else ""
        return f"its workflow's handlers are running{at}"
    if any(step.asked.kind == e.AGENT for step in steps):
        return "the children that it awaits have not ended yet"
    return "its worker is still at it"
