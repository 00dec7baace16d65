"""The stage that turns the `health` topic into the `verdicts` topic."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal
from zlib import crc32

import msgspec
from confluent_kafka import Message
from msgspec import Struct

from keylane import clock, metrics
from keylane.clock import SECOND
from keylane.health import erased, parents
from keylane.health.evidence import Evidence, fold
from keylane.health.report import report
from keylane.health.rules import Assessment, acknowledged_by, verdict
from keylane.messages.reading import EARLIEST, BadReceipt, read_receipt
from keylane.messages.receipts import Acknowledged, Awaited, Receipt, receipt_key, split_key
from keylane.messages.results import ENDED
from keylane.messages.verdicts import NEEDS_PERSON, VerdictName
from keylane.service import Service
from keylane.settings import Settings
from keylane.streams.handler import Output, Table
from keylane.streams.loop import Loop
from keylane.streams.pace import Pace
from keylane.streams.stage import Stage

DAY = 86400 * SECOND
# How soon a verdict that still stands is written again, if its run has sent newer receipts.
REFRESH = 30 * SECOND
# How long receipts that are already overdue when they arrive wait for those that follow them.
GRACE = SECOND
CLOCK_AHEAD = timedelta(days=1)
# The row whose `latest_at` is that of the newest run forgotten. A run's key has a slash.
HORIZON = "horizon"

_encode = msgspec.json.Encoder().encode


class EvidenceRow(Struct, array_like=True, gc=False):
    """A run's evidence, and what was last written of it. An evicted run keeps only a stub."""

    v: Literal[1]
    evidence: Evidence
    written: int
    judged_at: datetime = EARLIEST
    verdict: VerdictName | None = None
    reason_digest: int = 0
    reached_at: datetime = EARLIEST
    written_up_to: datetime | None = None
    acknowledged_by: str | None = None
    evicted: bool = False
    resolved: bool = False
    erased: bool = False
    continued: bool = False
    told: dict[str, parents.Told] | None = None


def aggregator_service(settings: Settings) -> Service:
    source, changelog = settings.topic("health"), settings.topic("evidence")
    handler = Aggregator(settings)
    stage = Stage(settings, source, changelog, EvidenceRow, handler, label, metrics.VERDICTS)
    # A run whose receipts share a batch is loaded, judged and stored only once.
    return Loop(settings, "aggregator", stage, pace=Pace(linger=0.25, busy_linger=1, batch=20_000))


def label(row: EvidenceRow) -> str:
    """What the metric counts this run as. A row without a verdict is not counted."""
    if row.resolved:
        return "resolved"
    if row.continued:
        return "continued"
    return "acknowledged" if row.acknowledged_by else row.verdict or ""


class Aggregator:
    def __init__(self, settings: Settings) -> None:
        self._health = settings.topic("health")
        self._verdicts = settings.topic("verdicts")
        self._retention = round(settings.retention_days * DAY)
        # Duplicates can be days late, but a short retention must still bound the table.
        lateness = min(max(7 * self._retention, 300 * SECOND), 7 * DAY)
        self._stub_life = max(self._retention, lateness)

    def handle(
        self, messages: Sequence[Message], table: Table[EvidenceRow], out: Output, now: int
    ) -> None:
        moment = clock.to_datetime(now)
        for ids, receipts in _by_run(messages, table, out, moment).items():
            key = receipt_key(*ids)
            name = key.decode()
            row = table.get(name)
            if row is None:
                if not out.owns(key):
                    for receipt in receipts:
                        out.send(self._health, key, _encode(receipt))
                    continue
                row = EvidenceRow(1, Evidence(), now)
            elif row.evicted:
                if not (receipts := _newer_than(row.evidence, receipts)):
                    continue
                row.evicted = False
            latest = fold(row.evidence, receipts).latest_at
            if row.erased or erased.is_among(receipts):
                row.erased, row.evidence = True, erased.without_content(row.evidence)
                if not row.evidence.effects:  # none is unsettled
                    out.send(self._verdicts, key, None)
                    stub = EvidenceRow(1, _stub(row.evidence), now, evicted=True, erased=True)
                    table.put(name, stub, now + self._stub_life)
                    continue
                row.reason_digest = 0  # so that it is written again, without its texts
            # By the run's own time: in a backlog, its next receipts may be still to come.
            row.judged_at = max(row.judged_at, min(moment, latest or EARLIEST))
            if row.evidence.waits and any(map(parents.is_trouble, receipts)):
                row.judged_at = max(row.judged_at, moment)  # it bears the time of its wait
            due = self._judge(ids, key, row, out, now)
            table.put(name, row, due if due is None or due > now else now + GRACE)

    def wake(self, keys: Sequence[str], table: Table[EvidenceRow], out: Output, now: int) -> None:
        moment = clock.to_datetime(now)
        for name in keys:
            if (row := table.get(name)) is None:
                continue
            if row.verdict is None:
                _forget(name, row, table)
                continue
            row.judged_at = max(row.judged_at, moment)
            due = self._judge(split_key(name), name.encode(), row, out, now)
            if due is not None and due <= now:
                out.send(self._verdicts, name.encode(), None)
                row = EvidenceRow(1, _stub(row.evidence), now, evicted=True)
                due = now + self._stub_life
            table.put(name, row, due)

    def _judge(
        self, ids: tuple[str, str], key: bytes, row: EvidenceRow, out: Output, now: int
    ) -> int | None:
        """Write the verdict if it has changed. Returns when the row next needs attention."""
        evidence = row.evidence
        if evidence.latest_at is None:
            return now + self._stub_life  # An acknowledgement alone makes no run.
        assessment = verdict(evidence, row.judged_at)
        outdated = evidence.latest_at != row.written_up_to
        if _update_verdict(row, assessment) or (outdated and now >= row.written + REFRESH):
            record = report(*ids, evidence, assessment, row.reached_at, row.acknowledged_by)
            out.send(self._verdicts, key, _encode(record))
            row.written = max(row.written, now)
            row.written_up_to, outdated = evidence.latest_at, False
        if evidence.parents:
            row.told, words = parents.news(ids, evidence, assessment, row.told or {})
            for word in words:
                out.send(self._health, receipt_key(word.workflow_id, word.run_id), _encode(word))

        due = clock.from_datetime(assessment.until) if assessment.until else None
        if outdated:
            return min(row.written + REFRESH, due or row.written + REFRESH)
        if due is None and _may_be_evicted(row):
            # From when it was written, so that a run reported late is still shown for as long.
            return row.written + self._retention
        return due


def _by_run(
    messages: Sequence[Message], table: Table[EvidenceRow], out: Output, now: datetime
) -> dict[tuple[str, str], list[Receipt]]:
    """The usable receipts of each run. The others become dead letters."""
    forgotten = table.get(HORIZON)
    oldest = (forgotten and forgotten.evidence.latest_at) or EARLIEST - CLOCK_AHEAD
    newest = now + CLOCK_AHEAD
    runs: dict[tuple[str, str], list[Receipt]] = defaultdict(list)
    for message in messages:
        try:
            receipt = read_receipt(message.value())
            if receipt.at > newest:
                raise BadReceipt(f"`at` is more than a day ahead: {receipt.at.isoformat()}")
            if receipt.at <= oldest and _is_unknown_run(receipt, table, out):
                if parents.is_word(receipt):  # of a child that has outlived its parent
                    continue
                raise BadReceipt("the receipt is as old as runs that were evicted and forgotten")
        except BadReceipt as error:
            out.dead_letter(message, str(error))
        else:
            runs[receipt.workflow_id, receipt.run_id].append(receipt)
    return runs


def _is_unknown_run(receipt: Receipt, table: Table[EvidenceRow], out: Output) -> bool:
    key = receipt_key(receipt.workflow_id, receipt.run_id)
    return out.owns(key) and table.get(key.decode()) is None


def _update_verdict(row: EvidenceRow, assessment: Assessment) -> bool:
    """Make this the row's verdict. Returns whether that is a change."""
    digest, row.resolved = crc32(assessment.reason.encode()), bool(assessment.resolved_by)
    row.continued = bool(assessment.continued_in)
    changed = assessment.verdict != row.verdict or digest != row.reason_digest
    if changed:
        if assessment.verdict != row.verdict:
            row.reached_at = row.judged_at
            _expire_acknowledgement(row)
        row.verdict, row.reason_digest, row.acknowledged_by = assessment.verdict, digest, None
    if row.evidence.acknowledged and not row.acknowledged_by:
        row.acknowledged_by = acknowledged_by(row.evidence, assessment)
        return changed or row.acknowledged_by is not None
    return changed


def _expire_acknowledgement(row: EvidenceRow) -> None:
    """Replace it by a nameless one that its duplicates cannot beat, in case the verdict returns."""
    if (old := row.evidence.acknowledged) and row.acknowledged_by and old[1] == row.verdict:
        row.evidence.acknowledged = (old[0] + timedelta(microseconds=1), old[1], "")


def _may_be_evicted(row: EvidenceRow) -> bool:
    if row.verdict in NEEDS_PERSON:
        return row.resolved or row.acknowledged_by is not None
    return row.evidence.status in ENDED


def _stub(evidence: Evidence) -> Evidence:
    """Enough to tell a late duplicate from a new receipt, and to know that the run had ended."""
    return Evidence(evidence.latest_at, evidence.heard_at, evidence.status, evidence.status_at)


def _newer_than(stub: Evidence, receipts: list[Receipt]) -> list[Receipt]:
    known = stub.latest_at or EARLIEST
    return [r for r in receipts if r.at > known and not isinstance(r, Acknowledged | Awaited)]


def _forget(name: str, row: EvidenceRow, table: Table[EvidenceRow]) -> None:
    table.delete(name)
    if latest := row.evidence.latest_at:
        horizon = table.get(HORIZON) or EvidenceRow(1, Evidence(), 0)
        horizon.evidence.latest_at = max(latest, horizon.evidence.latest_at or latest)
        table.put(HORIZON, horizon)
