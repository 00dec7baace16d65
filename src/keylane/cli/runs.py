"""`keylane runs`."""

import re
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from keylane.cli.operator import (
    PAGE,
    AgentOption,
    RunIds,
    act_on_each,
    artifacts,
    await_arrival,
    database,
    paged,
    user,
)
from keylane.cli.output import JsonOption, emit_one, emit_rows
from keylane.errors import KeylaneError, NotFound, UsageError

app = typer.Typer(help="See runs, and act on them.", no_args_is_help=True)

Status = StrEnum("Status", "queued running waiting quarantined completed failed cancelled")
SomeRunIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
EveryOption = Annotated[
    str | None, typer.Option("--agent", help="Every quarantined run of this agent.")
]
TABLE_LIMIT = 100
_COLUMNS = ["run_id", "agent_name", "status"]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@app.command("list")
def list_(
    agent: AgentOption = None,
    status: Status | None = None,
    key: Annotated[str | None, typer.Option(help="Only the runs with this key.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {TABLE_LIMIT}, or all with --json.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    from keylane.operations.runs import list_runs

    most = limit or (None if as_json else TABLE_LIMIT)
    filters: dict[str, Any] = {"agent": agent, "status": status and status.value, "key": key}
    size = min(most or PAGE, PAGE)
    with database() as db:
        runs = paged(lambda last: list_runs(db, **filters, before=last, limit=size), "run_id")
        columns = [*_COLUMNS, "key", "created_at", "error"]
        emit_rows(islice(runs, most), columns, as_json, empty="No runs.")
        if not limit and next(runs, None):
            print(f"These are the newest {most}. --limit shows more.", file=sys.stderr)


@app.command()
def show(run_id: Annotated[str, typer.Argument(metavar="ID")], as_json: JsonOption = False) -> None:
    """Show a run: its context, steps, effects, waits and audit history."""
    from keylane.operations.audit import show_run

    with database() as db:
        await_arrival(db, run_id)
        try:
            emit_one(show_run(db, run_id), as_json)
        except NotFound as error:
            raise NotFound(_set_aside_event(run_id) or str(error)) from None


def _set_aside_event(run_id: str) -> str | None:
    from keylane.operations.dead_letters import list_letters, set_aside_event
    from keylane.settings import load_settings

    with suppress(KeylaneError):  # showing a run needs no Kafka
        if re.fullmatch("[0-9a-f]{32}", run_id):
            return set_aside_event(list_letters(load_settings()), run_id)
    return None


@app.command()
def artifact(
    run_id: Annotated[str, typer.Argument(metavar="ID")],
    sha256: Annotated[str, typer.Argument(help="From `show`. Its first digits are enough.")],
    output: Annotated[Path | None, typer.Option(help="Write to this file, not stdout.")] = None,
) -> None:
    """Read a large value or a file that a run has stored."""
    from keylane.operations.audit import find_artifact

    with database() as db:
        found = find_artifact(db, run_id, sha256)
    if output:
        artifacts().copy_to(found, output)
    else:
        sys.stdout.buffer.writelines(artifacts().stream(found))


@app.command()
def cancel(run_ids: RunIds, as_json: JsonOption = False) -> None:
    """Cancel runs. One that is executing ends once its calls have stopped."""
    _act("cancel", run_ids, as_json)


@app.command()
def retry(
    run_ids: SomeRunIds = None,
    agent: Annotated[str | None, typer.Option(help="With --since: this agent's.")] = None,
    since: Annotated[
        str | None, typer.Option(help="A time such as 2026-01-15T12:00:00Z, or an age such as 2h.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Retry failed runs, each as a linked run that repeats no verified effect."""
    from keylane.clock import from_datetime
    from keylane.operations.control import failed_since

    if agent and since and not run_ids:
        start = from_datetime(_time(since))
        with database() as db:
            run_ids = failed_since(db, agent, start)
    elif agent or since or not run_ids:
        raise UsageError("Either name the runs to retry, or give both --agent and --since.")
    _act("retry", run_ids, as_json, "retry_of")


@app.command()
def reopen(run_ids: RunIds, as_json: JsonOption = False) -> None:
    """Run completed runs that did not deliver again, each as a linked run."""
    _act("reopen", run_ids, as_json, "retry_of")


@app.command()
def recheck(run_ids: RunIds, as_json: JsonOption = False) -> None:
    """Run the deliverable checks of completed runs again."""
    _act("recheck", run_ids, as_json)


@app.command()
def recover(run_ids: RunIds, as_json: JsonOption = False) -> None:
    """Cut off a stuck run's calls and resume it from its record. Once per run."""
    _act("recover", run_ids, as_json)


@app.command()
def migrate(
    run_ids: SomeRunIds = None,
    function: Annotated[
        str | None, typer.Option("--with", help="A function in migrations/, such as archive.v2.")
    ] = None,
    agent: EveryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let quarantined runs carry on under the new definition."""
    _decide("migrate", run_ids, agent, as_json, function)


@app.command()
def replan(
    run_ids: SomeRunIds = None, agent: EveryOption = None, as_json: JsonOption = False
) -> None:
    """Start quarantined runs over from their input. They keep their ledger."""
    _decide("replan", run_ids, agent, as_json)


@app.command()
def abort(
    run_ids: SomeRunIds = None, agent: EveryOption = None, as_json: JsonOption = False
) -> None:
    """End quarantined runs as cancelled."""
    _decide("abort", run_ids, agent, as_json)


def _act(action: str, run_ids: list[str], as_json: bool, *columns: str) -> None:
    from keylane.operations import control

    act, by = getattr(control, action), user()
    with database() as db:
        act_on_each(db, run_ids, lambda run: act(db, run, by), [*_COLUMNS, *columns], as_json)


def _decide(
    choice: Any,
    run_ids: list[str] | None,
    agent: str | None,
    as_json: bool,
    function: str | None = None,
) -> None:
    from keylane.operations.control import decide_quarantine, list_quarantined

    if bool(run_ids) == bool(agent):
        raise UsageError("Either name the runs, or give --agent.")
    with database() as db:
        every = paged(lambda last: list_quarantined(db, agent=agent, before=last), "run_id")
        act_on_each(
            db,
            run_ids or sorted(run["run_id"] for run in every),
            lambda run: decide_quarantine(db, run, choice, user(), function),
            _COLUMNS,
            as_json,
        )


def _time(text: str) -> datetime:
    try:
        if unit := _UNITS.get(text[-1]):
            return datetime.now(UTC) - timedelta(**{unit: float(text[:-1])})
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time
    except (ValueError, OverflowError):
        pass
    raise UsageError(
        f"--since {text} is neither a time with its zone, such as 2026-01-15T12:00:00Z, "
        "nor an age such as 90m, 2h or 1d."
    )
