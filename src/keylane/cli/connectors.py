"""`keylane connectors`."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict

from keylane.cli.operator import confirm, settings
from keylane.cli.output import (
    JsonOption,
    cell,
    despite_closed_pipe,
    emit_line,
    emit_one,
    emit_rows,
    warn,
)
from keylane.clock import now
from keylane.errors import UsageError
from keylane.times import parse_time

if TYPE_CHECKING:
    from keylane.operations.connectors.shapes import AgentPosition, ConnectorSummary, Fate, Peeked
    from keylane.operations.schedules.listing import ScheduleSummary
    from keylane.project.model import Project
    from keylane.project.schedules.fields import ScheduleSpec
    from keylane.settings import Settings

app = typer.Typer(help="See where connectors are, and run history again.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="An inbound connector.")]
MAX_PEEKED = 1000
_OUTCOMES = {
    "run": "would run",
    "signal": "would be a signal",
    "filtered": "filtered out",
    "tombstone": "skipped, a tombstone",
}


@app.callback()
def _quiet_logs() -> None:
    from keylane.logs import configure_logs

    configure_logs(logging.ERROR)


@contextlib.contextmanager
def _project() -> Iterator["Project"]:
    """Its modules may print, and so may its codecs, in processes of their own."""
    from keylane.project.loader import load_project

    output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield load_project(Path())
    finally:
        os.dup2(output, 1)
        os.close(output)


@app.command("list")
def list_connectors(as_json: JsonOption = False) -> None:
    """List each connector's position, lag and warnings, and each schedule's last and next tick."""
    from keylane.operations.connectors import listing
    from keylane.operations.connectors.fates import topology_of
    from keylane.operations.connectors.progress import Progress
    from keylane.streams.topics import connected

    own, local, declared = settings(), None, []
    try:
        if Path("connectors").is_dir():
            with _project() as project:
                local, declared = topology_of(own, project), project.schedules
    except UsageError:
        warn("This folder's project is not valid, so only deployed connectors are listed.")
    with connected(own) as admin:
        progress = Progress(own)
        progress.catch_up(admin)
        found = listing.list_connectors(own, admin, progress, local)
    rows = found if as_json else [_row(each, agent) for each in found for agent in each.agents]
    columns = ["name", "mode", "topic", "agent", "state", "lag", "position"]
    schedules = _schedules(own, declared)
    if found or not schedules:
        emit_rows(rows, columns, as_json, empty="No connectors.")
    if found and schedules and not as_json:
        emit_line("")
    if schedules:
        _show_schedules(schedules, as_json)
    for each in () if as_json else found:
        for warning in each.warnings:
            warn(warning.message)
        for agent in (agent for agent in each.agents if agent.lost):
            what = f"{agent.lost:,} offsets of {each.name} that {agent.agent_name} had not read"
            warn(f"Retention has removed {what}.")


def _schedules(own: "Settings", declared: Sequence["ScheduleSpec"]) -> list["ScheduleSummary"]:
    """The deployed ones, and those of this folder that are not."""
    from keylane.operations.letters.shelves import database_if_any
    from keylane.operations.schedules.listing import list_schedules, not_started

    with database_if_any(own, "locate_schedules") as db:
        deployed = {each.name: each for each in (list_schedules(db) if db else ())}
        if declared and not db:
            warn("PostgreSQL is away or not set up, so the schedules' states are not known.")
    known = {spec.name: not_started(spec) for spec in declared} | deployed
    return [known[name] for name in sorted(known)]


def _show_schedules(schedules: Sequence["ScheduleSummary"], as_json: bool) -> None:
    rows = [
        asdict(each) | asdict(agent) | {"agent": agent.agent_name}
        for each in schedules
        for agent in each.agents
    ]
    columns = ["name", "schedule", "timezone", "agent", "state", "last_tick_at", "next_tick_at"]
    emit_rows(schedules if as_json else rows, [*columns, "skipped"], as_json)


def _row(connector: "ConnectorSummary", agent: "AgentPosition") -> dict[str, Any]:
    return {
        "name": connector.name,
        "mode": connector.mode,
        "topic": connector.topic,
        "agent": agent.agent_name,
        "state": agent.state,
        "lag": agent.lag if agent.lag_exact else f"about {agent.lag}",
        "position": " ".join(f"{p.partition}:{p.position}" for p in agent.partitions) or None,
    }


@app.command()
def peek(
    name: NameArgument,
    limit: Annotated[int, typer.Option(min=1, max=MAX_PEEKED, help="How many records.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """Show the latest records as this folder's agents would get them. It runs nothing.

    Of a schedule, show the next ticks.
    """
    from keylane.operations.connectors import peeking

    own = settings()
    with _project() as project:
        schedule = next((each for each in project.schedules if each.name == name.strip()), None)
        records, warnings = ([], []) if schedule else peeking.peek(own, project, name, limit)
    if schedule:
        _show_coming(schedule, limit, as_json)
        return
    if as_json or not records:
        emit_rows(records, (), as_json, empty="The topic has no committed records.")
    for record in () if as_json else records:
        _show_record(record)
    for warning in warnings:
        warn(warning)


def _show_coming(schedule: "ScheduleSpec", limit: int, as_json: bool) -> None:
    from keylane.operations.schedules.listing import coming_ticks

    for tick in coming_ticks(schedule, now(), limit):
        if as_json:
            emit_one(tick, as_json)
        else:
            emit_line(f"{tick.at:%Y-%m-%d %H:%M:%S} UTC, for {', '.join(tick.agents)}")
            emit_line(f"  {bytes(tick.payload).decode()}")


def _show_record(record: "Peeked") -> None:
    when = f", {record.timestamp:%Y-%m-%d %H:%M:%S} UTC" if record.timestamp else ""
    emit_line(f"partition {record.partition}, offset {record.offset}{when}")
    if record.payload is not None:
        emit_line(f"  {bytes(record.payload).decode()}")
    for fate in record.agents:
        emit_line(f"  {fate.agent_name}: {_told(fate)}")


def _told(fate: "Fate") -> str:
    if fate.outcome == "dead_letter":
        return f"a dead letter: {fate.reason}"
    parts = [_OUTCOMES[fate.outcome]]
    if fate.outcome != "tombstone":
        parts.append("no key" if fate.key is None else f"key {fate.key}")
        parts.append("no event id" if fate.event_id is None else f"event id {fate.event_id}")
    if fate.condition is not None:
        parts.append(f"condition {cell(fate.condition)}")
    return ", ".join(parts)


@app.command()
def rewind(
    name: NameArgument,
    to: Annotated[
        str,
        typer.Option(metavar="TIME", help="Such as 2026-01-15T12:00:00Z, or an age such as 2h."),
    ],
    agent: Annotated[
        list[str] | None, typer.Option(help="Only this agent. It may be repeated.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the preview.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run a connector's records from that time on again, after a preview."""
    from keylane.operations.connectors import rewinding

    time, own = parse_time(to, "--to"), settings()
    with _project() as project:
        planned = rewinding.plan(own, project, name, time, agent or ())
    report, acts = planned.report, not (dry_run or planned.is_empty)
    with despite_closed_pipe():
        if not as_json:
            emit_rows(report.agents, report.agents[0].__struct_fields__, as_json)
            for line in ("", *report.notes) if report.notes else ():
                emit_line(line)
            if planned.is_empty:
                emit_line("Nothing to rewind: no record from that time on has been read.")
        elif not (acts and yes):
            emit_one(report, as_json)
    if not acts:
        return
    confirm(yes, "Run this history again?", "Nothing was rewound")
    report = rewinding.rewind(own, planned)
    if as_json:
        emit_one(report, as_json)
    else:
        emit_line(f"Rewound {report.connector}. Routers begin within seconds, or when they start.")
