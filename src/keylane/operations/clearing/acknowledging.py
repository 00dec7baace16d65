"""Saying that a person has seen verdicts. A receipt tells the aggregator, which marks them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from keylane.clock import to_datetime
from keylane.errors import Conflict, NotFound
from keylane.messages.receipts import Acknowledged, receipt_key
from keylane.messages.results import ENDED
from keylane.messages.run_change import BulkChange, RefusedRun, RunChange
from keylane.messages.verdicts import (
    ACKNOWLEDGEABLE,
    Acknowledgement,
    BulkAcknowledgement,
    Verdict,
    VerdictName,
)
from keylane.operations import verdicts
from keylane.operations.queries import OutOfDate, now, optimistic, rows_of
from keylane.operations.runs import no_such_run
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

BATCH = 500

_decode = msgspec.json.Decoder(Verdict).decode


class Seen(NamedTuple):
    workflow_id: str
    run_id: str
    verdict: VerdictName
    at: datetime
    body: str | None  # of the verdict's row. None for a failed run whose end is not judged yet

    @property
    def id(self) -> str:
        return verdicts.row_id(self.workflow_id, self.run_id)


@optimistic
def acknowledge(
    db: Database,
    workflow_id: str,
    run_id: str,
    name: VerdictName,
    by: str,
    *,
    reason: str | None = None,
    at: datetime | None = None,
) -> Acknowledgement:
    """One verdict. It is refused if its `reason` or its `at` is no longer the one given."""
    if not (rows := rows_of(db, "read_acknowledgement", id=verdicts.row_id(workflow_id, run_id))):
        raise NotFound("There is no verdict for that workflow id and run id.")
    verdict = _decode(rows[0].body)
    if verdict.verdict != name:
        raise Conflict(f"The run's verdict is now {verdict.verdict}, not {name}.")
    if reason not in (None, verdict.reason):
        raise Conflict(f"The run is {name} for another reason now: {verdict.reason}.")
    if at not in (None, verdict.at):
        raise Conflict(
            f"That verdict is over. The run became {name} again at "
            f"{verdict.at:%Y-%m-%d %H:%M:%S} UTC."
        )
    if not _store(db, [_seen(verdict, rows[0])], by):
        raise OutOfDate
    return Acknowledgement(workflow_id, run_id, name, by)


def acknowledge_runs(db: Database, run_ids: Iterable[str], by: str) -> BulkChange:
    """Keylane's own runs. One that is refused does not stop the others."""
    changes, refused, remaining = [], [], iter(dict.fromkeys(run_ids))
    while batch := list(islice(remaining, BATCH)):
        ids = [run_id for run_id in batch if run_id.isprintable()]
        rows = {row.run_id: row for row in rows_of(db, "read_unacknowledged", ids=ids)}
        wanted = []
        for run_id in batch:
            try:
                wanted.append(_seen_of_run(run_id, rows.get(run_id)))
            except (Conflict, NotFound) as error:
                refused.append(RefusedRun(run_id, str(error)))
        stored = _store(db, wanted, by)
        for each in wanted:
            if each.id in stored:
                changes.append(RunChange(each.run_id, each.workflow_id, rows[each.run_id].status))
            else:
                refused.append(RefusedRun(each.run_id, "Its verdict has just changed."))
    return BulkChange(changes, refused, more=False)


def acknowledge_listed(
    db: Database,
    name: VerdictName,
    by: str,
    *,
    until: datetime | None = None,
    at_most: int | None = None,
    dry_run: bool = False,
) -> BulkAcknowledgement:
    """Every run with this verdict, of any system, but none that reached it after `until`."""
    _require_acknowledgeable(name)
    until = until or to_datetime(now(db))
    listed = verdicts.Filter([name], acknowledged=False, until=until)
    count = rows_of(db, "count_unclaimed", **listed.arguments())[0].runs
    if at_most is not None and count > at_most:
        raise Conflict(f"That is now {_some(count, name)}, not {at_most:,}. Nothing was done.")
    if dry_run:
        said = f"Would acknowledge {_some(count, name)}."
        return BulkAcknowledgement(name, count, until, True, said)
    count, before = 0, None
    while rows := verdicts.list_rows(db, listed, before, BATCH):
        wanted = [_seen(_decode(row.body), row) for row in rows if not row.pending_by]
        count += len(_store(db, wanted, by))
        before = f"{rows[-1].at} {rows[-1].id}"
    return BulkAcknowledgement(name, count, until, False, f"Acknowledged {_some(count, name)}.")


def _some(count: int, name: VerdictName) -> str:
    return f"{count:,} {name} verdict{'' if count == 1 else 's'}"


def _require_acknowledgeable(name: VerdictName) -> None:
    if name not in ACKNOWLEDGEABLE:
        raise Conflict(f"The verdict is {name}, which needs no person.")


def _seen(verdict: Verdict, row: Any) -> Seen:
    _require_acknowledgeable(verdict.verdict)
    if verdict.resolved_by:
        raise Conflict(f"The run was already resolved, by {verdict.resolved_by}.")
    if earlier := verdict.acknowledged_by or row.pending_by:
        raise Conflict(f"The verdict was already acknowledged, by {earlier}.")
    return Seen(verdict.workflow_id, verdict.run_id, verdict.verdict, verdict.at, row.body)


def _seen_of_run(run_id: str, row: Any) -> Seen:
    if row is None:
        raise no_such_run(run_id)
    if row.resolved_by:
        raise Conflict(f"The run was already resolved, by {row.resolved_by}.")
    verdict = _decode(row.body) if row.body else None
    if verdict and (row.status != "failed" or verdict.evidence.status in ENDED):
        return _seen(verdict, row)
    if row.status != "failed":
        raise Conflict(f"The run is {row.status}, and has no verdict yet.")
    if row.acknowledged:
        raise Conflict("The run was already acknowledged.")
    return Seen(row.agent, run_id, "failed", to_datetime(row.ended_at), None)


def _store(db: Database, wanted: Sequence[Seen], by: str) -> set[str]:
    """The ids of those that were still as they had been read."""
    if not wanted:
        return set()
    present, records = to_datetime(now(db)), []
    for workflow_id, run_id, name, at, _ in wanted:
        receipt = Acknowledged(
            v=1, workflow_id=workflow_id, run_id=run_id, at=max(present, at), verdict=name, by=by
        )
        key = receipt_key(workflow_id, run_id)
        records.append(outbox_record([("health", key, msgspec.json.encode(receipt))]))
    ids, bodies = [each.id for each in wanted], [each.body for each in wanted]
    rows = rows_of(db, "acknowledge_verdicts", ids=ids, bodies=bodies, records=records, by=by)
    return {row.id for row in rows}
