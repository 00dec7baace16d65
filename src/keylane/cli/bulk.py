"""`keylane runs`: the commands that take either ids or a filter."""

from typing import Annotated, Any

import typer

from keylane.cli.one_run import RunIds, act_on_named, emit_changes
from keylane.cli.operator import (
    database,
    user,
)
from keylane.cli.output import (
    JsonOption,
)
from keylane.errors import UsageError
from keylane.times import parse_time

app = typer.Typer()

SomeRunIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
EveryOption = Annotated[
    str | None, typer.Option("--agent", help="Every quarantined run of this agent.")
]


@app.command()
def cancel(
    run_ids: RunIds,
    force: Annotated[
        bool, typer.Option("--force", help="Skip a workflow's `except` and `finally` blocks.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Cancel runs. Each ends once its calls have stopped and its workflow's handlers have run."""
    act_on_named("force_cancel" if force else "cancel", run_ids, as_json)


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
    from keylane.operations.bulk.by_agent import retry_failed

    if agent and since and not run_ids:
        start = parse_time(since, "--since")
        with database() as db:
            emit_changes(retry_failed(db, agent, start, user()), "retry", as_json)
    elif agent or since or not run_ids:
        raise UsageError("Either name the runs to retry, or give both --agent and --since.")
    else:
        act_on_named("retry", run_ids, as_json)


@app.command()
def migrate(
    run_ids: SomeRunIds = None,
    function: Annotated[
        str | None, typer.Option("--with", help="A function in migrations/, such as archive.v2.")
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(help="This agent's quarantined runs, and those that wait on other code."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Let quarantined or waiting runs carry on under the new definition."""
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
    """End quarantined runs as cancelled, with no handler run."""
    _decide("abort", run_ids, agent, as_json)


def _decide(
    choice: Any,
    run_ids: list[str] | None,
    agent: str | None,
    as_json: bool,
    function: str | None = None,
) -> None:
    from keylane.operations.bulk.by_agent import decide_quarantined

    if run_ids and not agent:
        act_on_named(choice, run_ids, as_json, function)
    elif agent and not run_ids:
        with database() as db:
            emit_changes(decide_quarantined(db, agent, choice, user(), function), choice, as_json)
    else:
        raise UsageError("Either name the runs, or give --agent.")
