"""What the commands, the API and the pages say of schedules."""

from datetime import datetime
from itertools import groupby, islice
from typing import Literal, get_args

from msgspec import Raw, Struct, structs

from keylane.clock import to_datetime
from keylane.health.report import judge
from keylane.lanes.ticks import tick_payload
from keylane.messages.receipts import SCHEDULES
from keylane.messages.verdicts import Verdict
from keylane.operations.queries import moment, now, rows_of
from keylane.operations.schedules import alarms
from keylane.operations.schedules.rows import Row, read_rows
from keylane.operations.verdicts import row_id
from keylane.project.schedules.fields import CatchUp, ScheduleSpec
from keylane.store.database import Database

ScheduleState = Literal["scheduled", "not_started", "paused", "skipped", "overdue"]


class AgentTicks(Struct, frozen=True, kw_only=True):
    """`next_tick_at` is in the past while a tick is owed. `skipped` counts all that ever were."""

    agent_name: str
    state: ScheduleState
    last_tick_at: datetime | None = None
    last_run_id: str | None = None
    next_tick_at: datetime | None = None
    skipped: int = 0


class ScheduleSummary(Struct, frozen=True, kw_only=True):
    """Its state is the worst of its agents'. `skipped` lasts until that is acknowledged."""

    name: str
    type: Literal["cron"] = "cron"
    schedule: str
    timezone: str
    catch_up: CatchUp
    state: ScheduleState
    agents: list[AgentTicks]


class ComingTick(Struct, frozen=True):
    at: datetime
    payload: Raw
    agents: tuple[str, ...]


def list_schedules(db: Database) -> list[ScheduleSummary]:
    """The deployed ones, by name."""
    if not (rows := read_rows(db)):
        return []
    at, found = now(db), []
    reports = (id for (id,) in rows_of(db, "open_schedule_alarms", like=row_id(SCHEDULES, "")))
    skipping = {id.rpartition("@")[0] + "@" for id in reports if id.endswith(":skipped")}
    for name, group in groupby(rows, key=lambda row: row.name):
        own = list(group)
        agents = [_ticks(row, alarms.prefix_of(row) in skipping, at) for row in own]
        found.append(
            ScheduleSummary(
                name=name,
                schedule=own[0].expression,
                timezone=own[0].timezone,
                catch_up=own[0].catch_up,
                state=max((each.state for each in agents), key=get_args(ScheduleState).index),
                agents=agents,
            )
        )
    return found


def _ticks(row: Row, has_skipped: bool, at: int) -> AgentTicks:
    calm: ScheduleState = "skipped" if has_skipped else "paused" if row.paused else "scheduled"
    return AgentTicks(
        agent_name=row.agent,
        state=calm if row.overdue_at(at) is None else "overdue",
        last_tick_at=moment(row.last_at),
        last_run_id=row.last_run_id,
        next_tick_at=moment(row.next_at),
        skipped=row.skipped,
    )


def not_started(spec: ScheduleSpec) -> ScheduleSummary:
    return ScheduleSummary(
        name=spec.name,
        schedule=spec.config.schedule,
        timezone=spec.config.timezone,
        catch_up=spec.config.catch_up,
        state="not_started",
        agents=[AgentTicks(agent_name=agent, state="not_started") for agent in spec.agents],
    )


def coming_ticks(spec: ScheduleSpec, after: int, limit: int) -> list[ComingTick]:
    return [
        ComingTick(to_datetime(at), Raw(tick_payload(spec, at).text), spec.agents)
        for at in islice(spec.cron.after(after), limit)
    ]


def overdue_names(db: Database) -> list[str]:
    at = now(db)
    return sorted({row.name for row in read_rows(db) if row.overdue_at(at) is not None})


def overdue_verdicts(db: Database) -> list[Verdict]:
    """Those that health would give, for when no node is left to report or to judge them."""
    at, receipts = now(db), []
    for row in read_rows(db):
        if (tick := row.overdue_at(at)) is not None:
            receipt = alarms.overdue(row, tick, at)
            receipts.append(structs.replace(receipt, run_id=row.alarm or receipt.run_id))
    return judge(receipts, to_datetime(at))
