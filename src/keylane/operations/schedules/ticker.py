"""Sends the ticks of a project's schedules, while its deployment is the active one.

Every such node tries, by the database's clock. The statement that moves a schedule on also puts
its ticks in the outbox, and only one node's finds the row as it has read it.
"""

import threading
from collections.abc import Sequence

import structlog
from msgspec import structs

from keylane import metrics
from keylane.clock import SECOND, to_datetime
from keylane.lanes.submits import rules_of, submit_for
from keylane.lanes.ticks import tick_event_id, tick_payload, tick_run_id
from keylane.operations.queries import rows_of
from keylane.operations.schedules import alarms
from keylane.operations.schedules.rows import Row, Sent, declared, read_rows, read_shelved, store
from keylane.operations.schedules.rules import BATCH, Due, Gap, due, gap_in, matched
from keylane.project.model import Project
from keylane.project.renames import Names
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.reconnect import DatabaseService
from keylane.store.renames import read_names
from keylane.streams.topics import DEFAULT_EVENT_LIMIT
from keylane.tracing import current as tracing

log = structlog.get_logger()

PAUSE = SECOND // 2


class Ticker(DatabaseService):
    name = "ticker"

    def __init__(self, settings: Settings, project: Project) -> None:
        super().__init__(settings)
        self._project = project
        for spec in project.schedules:  # so that the first of each shows as an increase
            for agent in spec.agents:
                for outcome in ("sent", "skipped"):
                    metrics.TICKS.labels(spec.name, agent, outcome)

    def serve(self, db: Database, stop: threading.Event) -> None:
        while not stop.is_set():
            pause = take_turn(db, self._project)
            self.ready = True
            stop.wait(pause / SECOND)


def declared_rows(project: Project, names: Names, after: int) -> list[Row]:
    return [
        declared(spec, agent, names.original(agent), after)
        for spec in project.schedules
        for agent in spec.agents
    ]


def take_turn(db: Database, project: Project) -> int:
    """Bring the rows in line with the project, and send what is due. Returns how long to wait."""
    [state] = rows_of(db, "read_ticking")
    if state.deployment != project.deployment:
        return PAUSE
    turn = _Turn(db, project, state.now, state.restored_at)
    return max(min([PAUSE, *(at - state.now for at in turn.take())]), 0)


def _settled(row: Row, until: int) -> Row:
    """Once its ticks up to that time have been sent or reported."""
    return structs.replace(row, next_at=max(row.next_at, row.cron.next_after(until)))


class _Turn:
    def __init__(self, db: Database, project: Project, now: int, restored_at: int | None) -> None:
        self._db, self._project, self._now, self._restored_at = db, project, now, restored_at
        self._names = read_names(db)
        self._specs = {spec.name: spec for spec in project.schedules}

    def take(self) -> list[int]:
        """When each schedule that may tick is due next."""
        wanted, times = declared_rows(self._project, self._names, self._now), []
        for old, new in matched(read_rows(self._db), wanted):
            if old and new:
                times.append(self._advance(old, new))
            elif new:
                times.append(self._add(self._shelved(new) or new))
            elif old:
                self._remove(old)
        return times

    def _add(self, row: Row) -> int:
        if self._store(None, row):
            next_tick = row.cron.local(row.next_at).isoformat()
            log.info("schedule added", connector=row.name, agent=row.agent, next=next_tick)
        return row.next_at

    def _shelved(self, wanted: Row) -> Row | None:
        return read_shelved(self._db, wanted, self._project.deployment)

    def _advance(self, old: Row, wanted: Row) -> int:
        """Ticks that fell due under its earlier times are still owed."""
        now, retimed = self._now, old.cron != wanted.cron
        row = structs.replace(
            old,
            name=wanted.name,
            agent=wanted.agent,
            catch_up=wanted.catch_up,
            missed_after=wanted.missed_after,
        )
        held = (old.paused or old.blocked or old.in_flight >= BATCH) and not retimed
        found = Due([], None, row.next_at) if held or row.next_at > now else due(row, now)
        sent = [self._tick(row, at) for at in found.run]
        gaps = [found.gap, gap_in(row.cron, found.next_at - 1, now) if retimed else None]
        new = structs.replace(
            row,
            expression=wanted.expression,
            timezone=wanted.timezone,
            next_at=wanted.next_at if retimed else found.next_at,
            skipped=row.skipped + sum(gap.ticks for gap in gaps if gap),
        )
        if sent:
            new = structs.replace(
                new, last_at=sent[-1].at, last_run_id=sent[-1].submit.event.run_id
            )
        shelve = None
        if retimed:
            shelve = structs.replace(_settled(row, now), last_at=new.last_at)
            # A tick by the older deployment's times has stood in for those by its own.
            if (earlier := self._shelved(wanted)) and earlier.last_at == new.last_at:
                new = structs.replace(new, next_at=earlier.next_at)
        if new != old:
            self._store(old, new, sent, [*filter(None, gaps)], shelve)
        return now + PAUSE if held else new.next_at

    def _remove(self, row: Row) -> None:
        missed = self._now - row.missed_after - 1
        gap = gap_in(row.cron, row.next_at - 1, missed)
        if self._store(row, None, gaps=[gap] if gap else [], shelve=_settled(row, missed)):
            log.info("schedule removed", connector=row.name, agent=row.agent)

    def _tick(self, row: Row, at: int) -> Sent:
        spec = self._specs[row.name]
        times = {"schedule": row.expression, "timezone": row.timezone}
        spec = spec.model_copy(update={"config": spec.config.model_copy(update=times)})
        run_id = tick_run_id(row.name, row.original, at, self._now)
        submit = submit_for(
            rules_of(self._project.agents[row.agent], self._names),
            tick_payload(spec, at),
            run_id,
            self._now,
            tick_event_id(row.name, at),
            DEFAULT_EVENT_LIMIT,
            announced=True,
            connector_id=row.name,
            # A restore may have forgotten an earlier run of it.
            restored_at=self._restored_at if at <= (self._restored_at or 0) else None,
            trace=tracing.tracer.begin(run_id, {}) if tracing.tracer else None,
        )
        return Sent(at, submit)

    def _store(
        self,
        old: Row | None,
        new: Row | None,
        sent: Sequence[Sent] = (),
        gaps: Sequence[Gap] = (),
        shelve: Row | None = None,
    ) -> bool:
        row, now = new or old, self._now
        assert row
        reports = [alarms.skipped(row, gap, now) for gap in gaps]
        if row.alarm and not new:
            reports.append(alarms.over(row.alarm, None, now))
        receipts, own = [*map(alarms.to_health, reports)], self._project.deployment
        if not store(
            self._db, old, new, now, deployment=own, ticks=sent, receipts=receipts, shelve=shelve
        ):
            return False
        metrics.TICKS.labels(row.name, row.agent, "sent").inc(len(sent))
        for gap in gaps:
            metrics.TICKS.labels(row.name, row.agent, "skipped").inc(gap.ticks)
            span = {"first": to_datetime(gap.first), "last": to_datetime(gap.last)}
            times = {name: moment.isoformat() for name, moment in span.items()}
            log.warning("ticks were skipped", connector=row.name, agent=row.agent, **times)
        return True
