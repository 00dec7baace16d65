"""Moves each schedule past the ticks that had a run, which a restored PostgreSQL has forgotten."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain

import msgspec
from msgspec import structs

from keylane.ids import first_id_at
from keylane.lanes.ticks import claimed_tick, is_run_of, renewed
from keylane.messages.commands import Submit
from keylane.operations.queries import now, rows_of
from keylane.operations.schedules import alarms
from keylane.operations.schedules.rows import Row, read_rows, store
from keylane.operations.schedules.rules import matched
from keylane.operations.schedules.ticker import declared_rows
from keylane.project.model import Project
from keylane.store.database import Database, scalar
from keylane.store.renames import read_names
from keylane.store.sql import SQL


def unarrived_ticks(db: Database, lost: Container[str], at: int) -> Iterator[Submit]:
    """Those that were sent and have no run. One whose run id is reported as `lost` gets another."""
    for (command,) in db.execute(SQL["unarrived_ticks"], binary=True).fetchall():
        submit = msgspec.json.decode(command, type=Submit)
        if (run_id := submit.event.run_id) in lost:
            event = structs.replace(submit.event, run_id=renewed(run_id, at))
            submit = structs.replace(submit, event=event)
        yield submit


def settle_schedules(
    db: Database, project: Project, published: Iterable[str], restored: bool
) -> None:
    """After the merge. `published` are the runs that Kafka has a result of."""
    db.execute(SQL["clear_sent_ticks"])
    if not restored:
        return
    db.execute(SQL["clear_shelved"])  # their ticks may have run since the backup
    at, stored = now(db), read_rows(db)
    wanted = declared_rows(project, read_names(db).after(project, []), at)
    if not (stored or wanted):
        return
    pairs = list(matched(stored, wanted))
    deployed_at = scalar(db, SQL["last_introduction"])  # a schedule with no row came after that
    since = min(old.next_at if old else deployed_at for old, _ in pairs)
    known = (id for (id,) in rows_of(db, "runs_since", first=first_id_at(since)))
    runs = sorted(
        (id for id in chain(known, published) if since <= claimed_tick(id) <= at),
        key=claimed_tick,
        reverse=True,
    )
    for old, new in pairs:
        if old and not new:  # removed since the backup, so nobody can tell which ticks it owes
            ends = [alarms.to_health(alarms.over(old.alarm, None, at))] if old.alarm else []
            store(db, old, None, at, receipts=ends)
        elif new and (run_id := _latest(runs, old, new)):
            tick = claimed_tick(run_id)
            moved = structs.replace(
                new, next_at=new.cron.next_after(tick), last_at=tick, last_run_id=run_id
            )
            if old:
                moved = structs.replace(
                    moved, skipped=old.skipped, alarm=old.alarm, alarm_at=old.alarm_at
                )
            store(db, old, moved, at)


def _latest(runs: list[str], old: Row | None, new: Row) -> str | None:
    """Of those that its row does not know of."""
    names = {new.name, (old or new).name}
    later = (id for id in runs if not old or claimed_tick(id) > (old.last_at or 0))
    return next((id for id in later if any(is_run_of(id, it, new.original) for it in names)), None)
