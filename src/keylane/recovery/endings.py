"""The changes that give PostgreSQL the ends and calls that only Kafka remembers. No I/O."""

import msgspec

from keylane.clock import from_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Change, End, WaitRow, as_text
from keylane.journal.entries import Artifact
from keylane.journal.record import Record
from keylane.journal.recorder import OPERATOR, Recorder
from keylane.journal.values import decode
from keylane.messages.dispatch import Dismiss
from keylane.messages.receipts import Effect
from keylane.recovery.topic_reader import RunOutcome, RunReceipts

OUTPUT_LOST = "its result was lost: only a receipt says that it ended"
_CALL_LOST = "the record of this call was lost in a restore"


def outcome_in(reported: RunReceipts, held: bool = False) -> RunOutcome | None:
    if (end := reported.end) is None or end.status == "queued" or end.status == "running":
        return None
    error = None if end.status == "cancelled" else OUTPUT_LOST
    outcome = RunOutcome(end.run_id, end.workflow_id, end.status, end.at, error=error)
    if end.continued_in:
        outcome.context["collected_into" if held else "restarted_by"] = end.continued_in
    return outcome


def continued_in(record: Record) -> str | None:
    """The run that has collected this one's event, or has taken its place."""
    return record.ended.restarted_by if record.ended else record.collected_into


def ending(record: Record, outcome: RunOutcome, reported: RunReceipts) -> Change:
    """Ends a run as it had ended. A call that no receipt settles goes to an operator."""
    run_id, at = record.event.run_id, from_datetime(outcome.ended_at)
    if outcome.status == "cancelled" and not (
        record.started_at or "restarted_by" in outcome.context
    ):
        own = record.event.context()
        added = {name: value for name, value in outcome.context.items() if name not in own}
        dismiss = msgspec.json.encode(Dismiss(run_id=run_id, at=at, context=added))
        return Change(run_id, dismiss, move=End(run_id, "cancelled", at))
    recorder, stored_until = Recorder(record, lambda: at, None), record.last_at
    for step in record.steps:
        receipt = reported.effects.get(step.asked.operation_id or "")
        settled = receipt and receipt.state in ("verified", "none")
        if receipt and settled and step.effect in ("attempted", "unknown"):
            recorder.close_doubt(step.effect_token, e.WITHDRAWN)
            phase: e.Phase = "verified" if receipt.state == "verified" else "denied"
            recorder.advance(step, phase, state=receipt.state, evidence=receipt.evidence)
        elif receipt and not settled and _is_of_a_later_attempt(receipt, step, stored_until):
            recorder.close_doubt(step.effect_token, e.WITHDRAWN)
            recorder.advance(step, "attempted", state="attempted", safety=step.safety)
    artifact = Artifact.parse(decode(outcome.output))
    output = e.Stored(artifact=artifact) if artifact else e.Stored(outcome.output)
    by = outcome.context.get("restarted_by")
    end = recorder.end(outcome.status, outcome.error, output, restarted_by=by)
    change = recorder.take(record.spent, end)
    change.outgoing = [each for each in change.outgoing if each[0] == "health"]
    return change


def _is_of_a_later_attempt(receipt: Effect, step: e.StepState, stored_until: int) -> bool:
    """Whatever was decided about the stored attempt then says nothing about the effect."""
    over = step.attempts > 0 and step.effect in ("unknown", "none") and not step.finished
    return over and from_datetime(receipt.at) > stored_until


def forgotten_effects(run_id: str, record: Record | None, reported: RunReceipts, at: int) -> Change:
    """Opens an operator's wait for each unsettled call that only its receipts remember."""
    known = {call.asked.operation_id for call in record.writes()} if record else set()
    opened = [
        WaitRow(
            token=f"{effect.operation_id}.restored",
            run_id=run_id,
            waiter=run_id,
            agent=reported.agent,
            kind="effect",
            name=effect.operation_id,
            owner=OPERATOR,
            deadline=None,
            detail=as_text({"target": effect.target, "request": None, "error": _CALL_LOST}),
            opened_at=at,
        )
        for effect in reported.unsettled()
        if effect.operation_id not in known
    ]
    return Change(run_id, opened=opened)
