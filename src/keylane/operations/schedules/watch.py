"""Housekeeping's look at the schedules. It goes on where no node ticks."""

from msgspec import structs

from keylane import metrics
from keylane.clock import SECOND
from keylane.operations.queries import now, rows_of
from keylane.operations.schedules import alarms
from keylane.operations.schedules.rows import Row, read_rows, store
from keylane.operations.schedules.ticker import take_turn
from keylane.project.model import Project
from keylane.store.database import Database


class ScheduleWatch:
    def __init__(self, project: Project | None, retention: int) -> None:
        self._project, self._retention = project, retention
        self._measured: set[tuple[str, str]] = set()
        self._had_rows = True

    def look(self, db: Database) -> None:
        rows = read_rows(db)
        if not (rows or self._had_rows):
            return
        self._had_rows, at = bool(rows), now(db)
        rows_of(db, "forget_sent_ticks", retention=self._retention)
        self._measure(rows, at)
        for row in rows:
            _report(db, row, at)
        if rows and self._project and not self._project.schedules:
            take_turn(db, self._project)  # it has no ticker to remove another project's

    def _measure(self, rows: list[Row], at: int) -> None:
        for row in rows:
            late = at - (row.overdue_at(at) or at)
            metrics.TICK_OVERDUE.labels(row.name, row.agent).set(late / SECOND)
            metrics.NEXT_TICK.labels(row.name, row.agent).set(row.next_at / SECOND)
        before, self._measured = self._measured, {(row.name, row.agent) for row in rows}
        for labels in before - self._measured:
            metrics.TICK_OVERDUE.remove(*labels)
            metrics.NEXT_TICK.remove(*labels)


def _report(db: Database, row: Row, at: int) -> None:
    tick = row.overdue_at(at)
    if tick is not None and not row.alarm:
        receipt = alarms.overdue(row, tick, at)
        new = structs.replace(row, alarm=receipt.run_id, alarm_at=tick)
    elif tick is None and row.alarm:
        has_run = (row.last_at or 0) >= (row.alarm_at or 0)
        receipt = alarms.over(row.alarm, row.last_run_id if has_run else None, at)
        new = structs.replace(row, alarm=None, alarm_at=None)
    else:
        return
    store(db, row, new, at, receipts=[alarms.to_health(receipt)])
