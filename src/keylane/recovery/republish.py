"""Republishes what Kafka lacks: receipts through the outbox, and results as records to write."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Raw, structs

from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Change, Outgoing
from keylane.journal.receipts import RunReporter, approval_receipt
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.recorder import result_of
from keylane.journal.values import MAX_PUBLISHED_BYTES
from keylane.messages.commands import Event, Finish
from keylane.messages.receipts import EffectState, Receipt, Status, Wait, receipt_key
from keylane.messages.results import Result, result_headers
from keylane.messages.verdicts import RunStatus
from keylane.recovery.endings import continued_in
from keylane.recovery.runs import Runs
from keylane.recovery.topic_reader import RunReceipts, decode_outcome
from keylane.settings import Settings
from keylane.streams.output import ANY_PARTITION, KafkaRecord, key_hash

RUN_LOST = "the run was lost with its record. An event of a source topic gets another run"
_RESOLVED: dict[str, EffectState] = {"not_happened": "none", "happened": "verified"}

_encode = msgspec.json.Encoder().encode


class Republisher:
    def __init__(
        self, settings: Settings, runs: Runs, receipts: Mapping[str, RunReceipts], now: int
    ) -> None:
        """`receipts`: those that Kafka has, by run id."""
        self._results: list[tuple[str, KafkaRecord]] = []  # each with its lane
        self._topic, self._artifacts = settings.topic("results"), Artifacts(settings)
        self._runs, self._receipts, self._now = runs, receipts, now

    def restate(self, ids: set[str], owed: set[str], finishes: Mapping[str, Finish]) -> None:
        """These runs' receipts, and the results of the `owed` ones."""
        self._runs.apply(self._from_journals(ids | owed, owed - finishes.keys()))
        for run_id in owed & finishes.keys():
            finish = finishes[run_id]
            self._add_result(run_id, finish.lane, finish.result, finish, finish.types)

    def fail_lost(self, ids: Iterable[str]) -> None:
        """Fail the runs whose record is lost. Only a receipt can still name their agent."""
        ends = []
        for run_id in filter(self._receipts.__contains__, ids):
            agent = self._receipts[run_id].agent
            result = Result(
                run_id=run_id,
                agent_name=agent,
                status="failed",
                error=RUN_LOST,
                ended_at=to_datetime(self._now),
                context={"run_id": run_id, "agent_name": agent},
                source=None,
            )
            self._add_result(run_id, run_id, _encode(result), None)
            ends.append(_status(agent, run_id, "failed", self._now))
        self._runs.apply(Change("", outgoing=[end]) for end in ends)

    def disown(self, approvals: Iterable[Wait]) -> None:
        """Nobody can decide these. With no deadline, their runs are `uncertain` at once."""
        anew = partial(structs.replace, at=to_datetime(self._now), state="open", deadline=None)
        lost = (_outgoing(anew(each)) for each in approvals)
        self._runs.apply(Change("", outgoing=[each]) for each in lost)

    def cancel_abandoned(self, agents: Mapping[str, str]) -> None:
        """By run id. Their events have other runs, so these get no result."""
        ends = (_status(agent, id, "cancelled", self._now) for id, agent in agents.items())
        self._runs.apply(Change("", outgoing=[end]) for end in ends)

    def results(self, commands: int, results: int) -> list[KafkaRecord]:
        """As a scheduler writes them, given those topics' partitions: a lane's in one, in order."""
        records = [
            (topic, value, key, key_hash(lane.encode()) % commands % results, headers)
            for lane, (topic, value, key, _, headers) in self._results
        ]
        return sorted(records, key=lambda record: decode_outcome(record[1] or b"").ended_at)

    def _from_journals(self, ids: set[str], with_result: set[str]) -> Iterator[Change]:
        decided = self._runs.decisions()
        for run_id, rows in self._runs.journals(ids):
            reported = self._receipts.get(run_id) or RunReceipts()
            yield Change(run_id, outgoing=_restated(rows, decided, reported, self._now))
            if run_id in with_result:
                record = SalvagedRecord(rows)
                result = _encode(result_of(record, self._output(record)))
                event, types = record.event, record.ended.output.types if record.ended else None
                self._add_result(run_id, event.lane, result, event, types)

    def _output(self, record: Record) -> object:
        """As a result carries it. An artifact that is too large, or is lost, is referred to."""
        if not record.ended:
            return None
        output = record.ended.output
        if output.artifact and output.artifact.size <= MAX_PUBLISHED_BYTES:
            with suppress(ArtifactError):
                return Raw(self._artifacts.read_bytes(output.artifact))
        return output.artifact or output.json

    def _add_result(
        self,
        run_id: str,
        lane: str,
        result: bytes | Raw,
        run: Event | Finish | None,
        types: str | None = None,
    ) -> None:
        headers = (
            result_headers(run_id, run.source_key, run.trace, run.key_schema, types)
            if run
            else None
        )
        record = self._topic, bytes(result), run_id.encode(), ANY_PARTITION, headers
        self._results.append((lane, record))


def _restated(
    rows: list[e.Row], decided: Mapping[str, e.Decision], reported: RunReceipts, now: int
) -> list[Outgoing]:
    """The receipts that give a run's verdict. Where Kafka has them already, they change nothing."""
    record = SalvagedRecord(rows)
    agent, run_id = record.event.agent, record.event.run_id
    reporter = RunReporter(record, lambda: now)
    reporter.outgoing.append(_status(agent, run_id, "queued", record.admission.at))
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
        # A run that goes on asks anew for a forgotten approval. That of an ended run is lost.
        stands = (
            name in record.waits or record.ended
            if wait.outlives
            else name in waits or record.quarantine
        )
        if wait.state == "open" and not stands:
            closed = structs.replace(wait, at=to_datetime(now), state="closed")
            reporter.outgoing.append(_outgoing(closed))
    for opened in record.outliving_waits():
        if opened.token in decided:
            reporter.outgoing.append(approval_receipt(agent, run_id, opened.token, now))
        else:
            reporter.wait_opened(structs.replace(opened, at=now))
    if record.ended:
        status, at = record.ended.status, record.ended.at
        reporter.outgoing.append(_status(agent, run_id, status, at, continued_in(record)))
    elif record.dismissed:
        at = record.dismissed.at
        reporter.outgoing.append(_status(agent, run_id, "cancelled", at, continued_in(record)))
    elif record.quarantine and record.started_at:
        reporter.quarantine("open")
    else:
        for opened in waits.values():
            reporter.wait_opened(structs.replace(opened, at=now))
    return reporter.outgoing


def _status(agent: str, run_id: str, name: RunStatus, at: int, into: str | None = None) -> Outgoing:
    moment = to_datetime(at)
    return _outgoing(
        Status(v=1, workflow_id=agent, run_id=run_id, at=moment, status=name, continued_in=into)
    )


def _outgoing(receipt: Receipt) -> Outgoing:
    return "health", receipt_key(receipt.workflow_id, receipt.run_id), _encode(receipt)
