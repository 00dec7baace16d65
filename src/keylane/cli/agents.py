"""`keylane agents`, `lanes` and `deployments`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from keylane.cli.operator import AgentOption, database, settings, user
from keylane.cli.output import (
    DirectoryArgument,
    JsonOption,
    emit_line,
    emit_one,
    emit_rows,
    warn_of_no_worker,
)
from keylane.hash_order import pin_hash_order

app = typer.Typer(help="See agents, and pause them.", no_args_is_help=True)
deployments = typer.Typer()


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """List the agents, with their load and their flow control."""
    from msgspec.structs import asdict

    from keylane.operations.agents import lacking_workers, list_agents

    load = ["running", "max_concurrent_runs", "queued", "waiting", "quarantined"]
    with database() as db:
        agents = list_agents(db)
    names = ["other_names"] if any(agent.other_names for agent in agents) else []
    columns = ["agent_name", "type", "paused", "workers", *load, *names, "flow_control"]
    rows = (asdict(it) | {"flow_control": ", ".join(it.flow_control) or None} for it in agents)
    emit_rows(agents if as_json else rows, columns, as_json, optional=["flow_control"])
    if lacking := [agent.agent_name for agent in lacking_workers(agents)]:
        warn_of_no_worker(lacking if len(lacking) < len(agents) else ())


@app.command()
def pause(agent: str, as_json: JsonOption = False) -> None:
    """Start no new run of an agent, and hold those whose first call waits for a rate limit.

    Its events are still admitted.
    """
    _set_paused(agent, True, as_json)


@app.command()
def resume(agent: str, as_json: JsonOption = False) -> None:
    """Let a paused agent's runs start again."""
    _set_paused(agent, False, as_json)


def _set_paused(agent: str, paused: bool, as_json: bool) -> None:
    from keylane.operations.agents import set_paused

    with database() as db:
        emit_one(set_paused(db, agent, paused, user()), as_json)


def lanes(
    agent: AgentOption = None,
    limit: Annotated[int, typer.Option(min=1, help="The longest lanes come first.")] = 1000,
    as_json: JsonOption = False,
) -> None:
    """List the busy keys: the active run and its age, the queue, and why it waits."""
    from keylane.operations.agents import count_lanes, list_lanes

    active = ["active_run_id", "status", "active_seconds"]
    columns = ["agent_name", "key", *active, "waiting", "oldest_wait_seconds", "why_waiting"]
    until = ["not_before"]
    with database() as db:
        found = list_lanes(db, agent=agent, limit=limit + 1)
        total = count_lanes(db, agent) if len(found) > limit else len(found)
    emit_rows(found[:limit], [*columns, *until], as_json, empty="No busy keys.", optional=until)
    if len(found) > limit:
        print(f"These are the longest {limit} of {total}. --limit shows more.", file=sys.stderr)


@deployments.callback(invoke_without_command=True)
def list_deployments(context: typer.Context, as_json: JsonOption = False) -> None:
    """List the latest versions of the project that workers have run, or preview the next."""
    from keylane.operations import agents

    if not context.invoked_subcommand:
        columns = ["deployment", "introduced_at", "active", "workers"]
        with database() as db:
            emit_rows(agents.list_deployments(db), columns, as_json)
            if agents.none_alive(db):
                warn_of_no_worker()


@deployments.command()
def preview(directory: DirectoryArgument = Path(), as_json: JsonOption = False) -> None:
    """Replay the open runs against a folder, calling nothing, and say which would go on."""
    given = settings()
    if not given.database_url:
        given = settings(directory)
    pin_hash_order(given.hash_seed)
    from keylane.artifacts.store import Artifacts
    from keylane.project.loader import load_project
    from keylane.store.database import connect
    from keylane.worker.preview import preview

    with redirect_stdout(sys.stderr):  # the project's code may print
        project = load_project(directory)
        with connect(given) as db:
            groups = preview(db, Artifacts(given), project)
    if as_json:
        emit_rows(groups, [], as_json)
        return
    total = sum(group.runs for group in groups)
    passing = sum(group.runs for group in groups if group.outcome == "passes")
    emit_line(
        f"Open runs: {total}. Would pass: {passing}. Would be quarantined: {total - passing}."
    )
    for group in groups:
        fate = "would pass" if group.outcome == "passes" else "would be quarantined"
        emit_line(f"{group.agent_name}: {group.runs} {fate}, such as {group.example_run_id}")
        for reason in group.reasons:
            emit_line(f"  {reason}")
