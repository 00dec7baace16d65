"""Brings runs' ends into PostgreSQL, and says again what Kafka has lost. No I/O."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw, structs

from keylane.clock import from_datetime, to_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Change, End, Outgoing, WaitRow, as_text
from keylane.journal.entries import Artifact
from keylane.journal.receipts import RunReporter
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.recorder import OPERATOR, Recorder
from keylane.journal.values import decode
from keylane.messages import receipts
from keylane.messages.dispatch import Dismiss
from keylane.messages.results import Result
from keylane.messages.verdicts import RunStatus
from keylane.recovery.topic_reader import RunOutcome, RunReceipts

OUTPUT_LOST = "its result was lost: only a receipt says that it ended"
RUN_LOST = "the run was lost with its record. An event of a source topic gets another run"
_CALL_LOST = "the record of this call was lost in a restore"
_RESOLVED: dict[str, receipts.EffectState] = {"not_happened": "none", "happened": "verified"}

_encode = msgspec.json.Encoder().encode


def outcome_in(reported: RunReceipts) -> RunOutcome | None:
    if (end := reported.end) is None or end.status == "queued" or end.status == "running":
        return None
    error = None if end.status == "cancelled" else OUTPUT_LOST
    return RunOutcome(end.run_id, end.workflow_id, end.status, end.at, error=error)


def ending(record: Record, outcome: RunOutcome, reported: RunReceipts) -> Change:
    """Ends a run as it had ended. A call that no receipt settles goes to an operator."""
    run_id, at = record.event.run_id, from_datetime(outcome.ended_at)
    if outcome.status == "cancelled" and not record.started_at:
        own = record.event.context()
        added = {name: value for name, value in outcome.context.items() if name not in own}
        dismiss = _encode(Dismiss(run_id=run_id, at=at, context=added))
        return Change(run_id, dismiss, move=End(run_id, "cancelled", at))
    recorder = Recorder(record, lambda: at, None)
    for step in record.steps:
        receipt = reported.effects.get(step.asked.operation_id or "")
        settled = receipt and receipt.state in ("verified", "none")
        if receipt and settled and step.effect in ("attempted", "unknown"):
            recorder.close_doubt(step.effect_token, e.WITHDRAWN)
            phase: e.Phase = "verified" if receipt.state == "verified" else "denied"
            recorder.advance(step, phase, state=receipt.state, evidence=receipt.evidence)
    artifact = Artifact.parse(decode(outcome.output))
    output = e.Stored(artifact=artifact) if artifact else e.Stored(outcome.output)
    change = recorder.take(record.spent, recorder.end(outcome.status, outcome.error, output))
    change.outgoing = [each for each in change.outgoing if each[0] == "health"]
    return change


def forgotten_effects(run_id: str, record: Record | None, reported: RunReceipts, at: int) -> Change:
    """Puts before an operator each unsettled call that only its receipts remember."""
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


def restated(
    rows: list[e.Row], decided: Mapping[str, e.Decision], reported: RunReceipts, now: int
) -> list[Outgoing]:
    """The receipts that give a run's verdict. Where Kafka has them already, they change nothing."""
    record = SalvagedRecord(rows)
    agent, run_id = record.event.agent, record.event.run_id
    reporter = RunReporter(record, lambda: now)
    reporter.outgoing.append(status(agent, run_id, "queued", record.admission.at))
    if record.started_at:
        reporter.running(record.started_at, None)
    entries = [entry for row in rows if isinstance(row, e.Checkpoint) for entry in row.entries]
    moved = {entry.step: entry.at for entry in entries if isinstance(entry, e.Advanced)}
    for call in record.writes():
        at = moved.get(call.asked.step, record.admission.at)
        decision = decided.get(call.effect_token)
        if call.effect == "unknown" and decision and decision.outcome != "withdrawn":
            effect = _RESOLVED.get(decision.outcome, "verified")
            call, at = structs.replace(call, effect=effect), max(at + 1, decision.at or 0)
        reporter.step_effect(call, at)
    for entry in entries:
        if isinstance(entry, e.Delivered):
            reporter.delivered(entry)
    waits = {wait.token: wait for wait in record.open_waits()}
    for name, wait in reported.waits.items():
        if wait.state == "open" and name not in waits and not record.quarantine:
            closed = structs.replace(wait, at=to_datetime(now), state="closed")
            reporter.outgoing.append(_outgoing(closed))
    if record.ended:
        reporter.outgoing.append(status(agent, run_id, record.ended.status, record.ended.at))
    elif record.dismissed:
        reporter.outgoing.append(status(agent, run_id, "cancelled", record.dismissed.at))
    elif record.quarantine and record.started_at:
        reporter.quarantine("open")
    else:
        for opened in waits.values():
            reporter.wait_opened(structs.replace(opened, at=now))
    return reporter.outgoing


def lost_result(agent: str, run_id: str, at: int) -> Raw:
    result = Result(
        run_id=run_id,
        agent_name=agent,
        status="failed",
        error=RUN_LOST,
        ended_at=to_datetime(at),
        context={"run_id": run_id, "agent_name": agent},
        source=None,
    )
    return Raw(_encode(result))


def status(agent: str, run_id: str, name: RunStatus, at: int) -> Outgoing:
    return _outgoing(
        receipts.Status(v=1, workflow_id=agent, run_id=run_id, at=to_datetime(at), status=name)
    )


def _outgoing(receipt: receipts.Receipt) -> Outgoing:
    return "health", receipts.receipt_key(receipt.workflow_id, receipt.run_id), _encode(receipt)
