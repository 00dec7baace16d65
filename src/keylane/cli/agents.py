"""`keylane agents`, `lanes` and `deployments`."""

import sys
from typing import Annotated

import typer

from keylane.cli.operator import AgentOption, database, user
from keylane.cli.output import JsonOption, emit_one, emit_rows

app = typer.Typer(help="See agents, and pause them.", no_args_is_help=True)


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """List the agents, with their load."""
    from keylane.operations.agents import list_agents

    load = ["running", "max_concurrent_runs", "queued", "waiting", "quarantined"]
    with database() as db:
        agents = list_agents(db)
    names = ["other_names"] if any(agent.other_names for agent in agents) else []
    emit_rows(agents, ["agent_name", "type", "paused", *load, *names], as_json)


@app.command()
def pause(agent: str, as_json: JsonOption = False) -> None:
    """Start no new run of an agent. Its events are still admitted."""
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
    """List the busy keys: the active run, the number queued, the oldest wait."""
    from keylane.operations.agents import list_lanes

    columns = ["agent_name", "key", "run_id", "status", "waiting", "oldest_wait_seconds"]
    with database() as db:
        found = list_lanes(db, agent=agent, limit=limit + 1)
    emit_rows(found[:limit], columns, as_json, empty="No busy keys.")
    if len(found) > limit:
        print(f"These are the longest {limit}. --limit shows more.", file=sys.stderr)


def deployments(as_json: JsonOption = False) -> None:
    """List the latest versions of the project that workers have run."""
    from keylane.operations.agents import list_deployments

    columns = ["deployment", "introduced_at", "active", "workers"]
    with database() as db:
        emit_rows(list_deployments(db), columns, as_json)
