"""A schedule's row for one agent. Each change is one statement, with what it sends to Kafka."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from keylane.clock import SECOND
from keylane.journal.changes import Outgoing, as_text
from keylane.messages.commands import Submit
from keylane.operations.queries import rows_of
from keylane.project.schedules.cron import Cron
from keylane.project.schedules.fields import CatchUp, ScheduleSpec
from keylane.store.database import Database
from keylane.store.outbox import hurry, outbox_record

ARRIVAL = 60 * SECOND  # a tick that was sent has its run by then, unless Kafka or a role is down
PROBE = 3600 * SECOND  # for so long, one that has not holds back the next


class Row(Struct, frozen=True, kw_only=True):
    """The columns of `schedules`, and then what is read with them."""

    name: str
    original: str
    agent: str
    expression: str
    timezone: str
    catch_up: CatchUp
    missed_after: int
    next_at: int
    last_at: int | None = None
    last_run_id: str | None = None
    skipped: int = 0
    alarm: str | None = None
    alarm_at: int | None = None
    revision: int = 0

    paused: bool = False
    stalled_at: int | None = None  # the oldest tick that was sent long ago, and has no run
    in_flight: int = 0
    blocked: bool = False

    @property
    def cron(self) -> Cron:
        return Cron(self.expression, self.timezone)

    def overdue_at(self, now: int) -> int | None:
        """The oldest tick that should have a run by now, and has none."""
        if self.stalled_at is not None:
            return self.stalled_at
        return self.next_at if not self.paused and now - self.next_at > self.missed_after else None


class Sent(NamedTuple):
    at: int
    submit: Submit


def declared(spec: ScheduleSpec, agent: str, original: str, after: int) -> Row:
    """The row of a schedule that begins after this time."""
    return Row(
        name=spec.name,
        original=original,
        agent=agent,
        expression=spec.config.schedule,
        timezone=spec.config.timezone,
        catch_up=spec.config.catch_up,
        missed_after=round(spec.config.missed_after * SECOND),
        next_at=spec.cron.next_after(after),
    )


def read_rows(db: Database) -> list[Row]:
    found = rows_of(db, "read_schedules", arrival=ARRIVAL, probe=PROBE)
    return [Row(**each._asdict()) for each in found]


def read_shelved(db: Database, wanted: Row, deployment: str) -> Row | None:
    """The row as it was when an older deployment took over from this one."""
    fields = {key: getattr(wanted, key) for key in ("name", "original", "expression", "timezone")}
    found = rows_of(db, "read_shelved", deployment=deployment, **fields)
    return msgspec.structs.replace(wanted, **found[0]._asdict()) if found else None


def store(
    db: Database,
    old: Row | None,
    new: Row | None,
    now: int,
    *,
    deployment: str | None = None,
    ticks: Sequence[Sent] = (),
    receipts: Sequence[Outgoing] = (),
    shelve: Row | None = None,
) -> bool:
    """False if another writer came first, or if `deployment` is no longer the one that ticks."""
    commands = [msgspec.json.encode(each.submit) for each in ticks]
    outgoing: list[Outgoing] = [
        ("commands", each.submit.event.lane.encode(), command)
        for each, command in zip(ticks, commands, strict=True)
    ]
    record = outbox_record([*outgoing, *receipts])
    stored = rows_of(
        db,
        "store_schedule",
        deployment=deployment,
        name=old and old.name,
        original=old and old.original,
        revision=old and old.revision,
        row=new and as_text(msgspec.structs.replace(new, revision=now)),
        run_ids=[each.submit.event.run_id for each in ticks],
        times=[each.at for each in ticks],
        commands=commands,
        record=record,
        shelve=shelve and as_text(shelve),
    )
    if stored and record:
        hurry()
    return bool(stored)
