"""What an operator's action checks and stores. It uses no database, so the sandbox shares it."""

from typing import Any

import msgspec

from keylane.engine import cancelling
from keylane.engine.waits import check_name
from keylane.errors import Conflict, UsageError
from keylane.journal.changes import Change, Outgoing, WaitRow
from keylane.journal.entries import Decision, Note
from keylane.journal.receipts import effect_receipt
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.journal.values import decode
from keylane.lanes.payloads import BadEvent, parse
from keylane.messages.commands import MAX_RESULT_KEY
from keylane.messages.events import Address
from keylane.project.fields.basics import TEN_YEARS
from keylane.tracing.steps import hand_over

MAX_VALUE_BYTES = 1_000_000
MAX_REASON_LENGTH = 2000


def checked_reason(reason: str | None) -> str | None:
    if reason and len(reason) > MAX_REASON_LENGTH:
        raise UsageError(f"The reason is longer than {MAX_REASON_LENGTH} characters.")
    return reason and reason.encode(errors="backslashreplace").decode()


def check_signal_name(name: str) -> None:
    try:
        check_name(name, "A signal's name")
    except ValueError as error:
        raise UsageError(f"{error}.") from None


def checked_address(name: str, key: str, keep_for: float, by: str) -> Address:
    check_signal_name(name)
    if len(key) > MAX_RESULT_KEY:
        raise UsageError(f"The key is longer than {MAX_RESULT_KEY:,} characters.")
    try:
        key.encode()
    except UnicodeEncodeError:
        raise UsageError("The key holds a character that is not valid Unicode.") from None
    if not 0 < keep_for <= TEN_YEARS:
        raise UsageError("A signal is kept for more than 0 seconds, and for at most 10 years.")
    return Address(name, key, keep_for, by)


def checked_value(value: bytes) -> bytes:
    try:
        return parse(value, MAX_VALUE_BYTES)[0]
    except BadEvent as error:
        raise UsageError(f"{error}.".replace("the event", "The value", 1)) from None


def decision_detail(wait: WaitRow, decision: Decision) -> dict[str, Any]:
    """For the audit history."""
    reason = {"reason": decision.reason} if decision.reason else {}
    return {"by": decision.by, "token": wait.token, **reason}


def check_not_withdrawn(wait: WaitRow, decision: Decision) -> None:
    """For an approval that its run waits for."""
    if decision.outcome == "withdrawn":
        raise Conflict(
            f"The run {wait.run_id} waits for that approval. Reject it, or cancel the run."
        )


def resolved_effect(wait: WaitRow, happened: bool) -> dict[str, Any]:
    state, target = "verified" if happened else "none", decode(wait.detail)["target"]
    return {"operation_id": wait.name, "state": state, "evidence": "operator", "target": target}


def resolution_receipts(wait: WaitRow, happened: bool, at: int) -> list[Outgoing]:
    """The run may have ended, and then nobody else would correct its verdict."""
    at, fields = max(at, wait.opened_at + 1), resolved_effect(wait, happened)
    return [effect_receipt(wait.agent, run, at, **fields) for run in {wait.run_id, wait.waiter}]


def choice_detail(by: str, function: str | None) -> dict[str, str]:
    """`function` names a migration in the project's `migrations/` folder."""
    if function is not None and not all(part.isidentifier() for part in function.split(".")):
        raise UsageError(f"{function!r} is not a reference such as archive.to_v2.")
    return {"by": by, **({"function": function} if function else {})}


def leaves_handlers(record: Record, has_workflow: bool, quarantined: bool, force: bool) -> bool:
    """Whether a cancel is left to a worker, which runs the workflow's handlers."""
    if force or not (has_workflow and cancelling.may_have_handlers(record)):
        return False
    if quarantined:
        raise Conflict(
            f"The run {record.event.run_id} is quarantined, so its workflow cannot undo what it "
            "did. Migrate it and then cancel it, or skip its handlers with `abort` or `--force`."
        )
    return True


def check_choice(record: Record, choice: str, status: str) -> None:
    if status != "quarantined" and (choice, status) != ("migrate", "waiting"):
        allowed = "quarantined or waiting" if choice == "migrate" else "quarantined"
        raise Conflict(f"The run {record.event.run_id} is {status}, not {allowed}.")
    if choice == "replan" and record.cancel:
        raise Conflict(
            f"The run {record.event.run_id} was cancelled. Migrate it, so that its handlers run, "
            "or abort it."
        )


def checked_context(context: bytes) -> bytes:
    if not isinstance(decode(context := checked_value(context)), dict):
        raise UsageError("The context must be a JSON object of the fields that the call had set.")
    return context


def check_resolution(wait: WaitRow, gives_values: bool) -> None:
    if gives_values and "question" in decode(wait.detail):
        raise UsageError("That call keeps its result. Say only whether it stands or was undone.")


def cancellation(
    record: Record, action: str, detail: dict[str, Any], at: int, has_workflow: bool
) -> list[Change]:
    """The end of a run that no worker has."""
    noted = Change(record.event.run_id, msgspec.json.encode(Note(1, at, action, detail)))
    recorder = Recorder(record, lambda: at + 1, None)
    unfinished = cancelling.cut_short(record, cancelling.FORCED)
    if action == "cancel" and not detail.get("force"):
        unfinished = unfinished or cancelling.unreached(record, has_workflow)
    end = recorder.end("cancelled", unfinished)
    ending = recorder.take(record.spent, end)
    hand_over(record, ending)
    return [noted, ending]


def quarantine_receipts(record: Record, at: int) -> list[Outgoing]:
    """For a run that was quarantined while no worker had it."""
    reporter = Recorder(record, lambda: at, None).reporter
    reporter.quarantine("open")
    return reporter.outgoing
