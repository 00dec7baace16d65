"""What health is told of ticks that have had no run. Each report is judged as a run of its own."""

import re

import msgspec

from keylane.clock import to_datetime
from keylane.journal.changes import Outgoing
from keylane.messages.receipts import SCHEDULES, SKIPPED, Status, receipt_key
from keylane.operations.schedules.rows import Row
from keylane.operations.schedules.rules import MAX_COUNTED, Gap


def prefix_of(row: Row) -> str:
    """Of its reports' ids, which people type into commands."""
    name = re.sub(r"[\s/]", "_", row.name)
    return f"{name}:{row.original}@"


def overdue(row: Row, at: int, now: int) -> Status:
    """The same tick may be overdue twice, so the report's earlier end no longer counts."""
    cause = "no worker has sent it" if row.stalled_at is None else "it has not come through Kafka"
    return Status(
        v=1,
        workflow_id=SCHEDULES,
        run_id=f"{prefix_of(row)}{_time(at)}:overdue",
        at=to_datetime(now),
        status="queued",
        restarted_at=to_datetime(now),
        overdue=f"the tick of {_time(at)} has no run of {row.agent}: {cause}",
    )


def over(alarm: str, run_id: str | None, now: int) -> Status:
    """The end of an `overdue`. `run_id` is the run that has made up for it."""
    return Status(
        v=1,
        workflow_id=SCHEDULES,
        run_id=alarm,
        at=to_datetime(now),
        status="cancelled",
        continued_in=run_id,
    )


def skipped(row: Row, gap: Gap, now: int) -> Status:
    """It stands until someone acknowledges it."""
    count = f"{'at least ' if gap.ticks == MAX_COUNTED else ''}{gap.ticks:,} ticks"
    which = f"{count}, from {_time(gap.first)} to" if gap.ticks > 1 else "the tick of"
    return Status(
        v=1,
        workflow_id=SCHEDULES,
        run_id=f"{prefix_of(row)}{_time(gap.first)}:skipped",
        at=to_datetime(now),
        status="queued",
        overdue=f"{SKIPPED} {which} {_time(gap.last)}, for {row.agent}",
    )


def to_health(receipt: Status) -> Outgoing:
    return "health", receipt_key(SCHEDULES, receipt.run_id), msgspec.json.encode(receipt)


def _time(at: int) -> str:
    return f"{to_datetime(at):%Y-%m-%dT%H:%M:%SZ}"
