"""`keylane runs`."""

import sys
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any

import typer

from keylane.cli import bulk, one_run
from keylane.cli.operator import (
    PAGE,
    AgentOption,
    database,
    paged,
)
from keylane.cli.output import (
    JsonOption,
    emit_rows,
)

app = typer.Typer(help="See runs, and act on them.", no_args_is_help=True)

Status = StrEnum("Status", "queued running waiting quarantined completed failed cancelled")
TABLE_LIMIT = 100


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
        columns = ["run_id", "agent_name", "status", "key", "created_at", "error"]
        emit_rows(islice(runs, most), columns, as_json, empty="No runs.")
        if not limit and next(runs, None):
            print(f"These are the newest {most}. --limit shows more.", file=sys.stderr)


app.add_typer(one_run.app)
app.add_typer(bulk.app)
