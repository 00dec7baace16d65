"""`keylane state`."""

from typing import TYPE_CHECKING, Annotated

import typer

from keylane.cli.operator import PAGE, AgentOption, confirm, database, paged, user
from keylane.cli.output import JsonOption, emit_one, emit_rows, warn

if TYPE_CHECKING:
    from keylane.messages.state.states import StateDetail

AgentArgument = Annotated[
    str, typer.Argument(metavar="AGENT", help="Or, with no key, the id of a state.")
]
KeyArgument = Annotated[str | None, typer.Argument(metavar="KEY", show_default=False)]

app = typer.Typer(help="See and clear the state of keys.", no_args_is_help=True)


@app.command("list")
def list_(agent: AgentOption = None, as_json: JsonOption = False) -> None:
    """List the keys that have state."""
    from keylane.operations.state.states import list_states

    columns = ["state_id", "agent_name", "key", "size", "changed_at", "expires_at", "missed_runs"]
    with database() as db:
        rows = paged(lambda after: list_states(db, agent, after, PAGE), "state_id")
        emit_rows(rows, columns, as_json, empty="No state.", optional=columns[-2:])


@app.command()
def show(agent: AgentArgument, key: KeyArgument = None, as_json: JsonOption = False) -> None:
    """Show a key's state, as its last completed run left it."""
    emit_one(_find(agent, key), as_json)


@app.command()
def clear(
    agent: AgentArgument,
    key: KeyArgument = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Clear a key's state. Its next run finds an empty one."""
    from keylane.operations.state.states import clear_state

    found = _find(agent, key)
    confirm(yes, f"Clear the state of {found.key!r}, for good?", "Nothing was cleared")
    with database() as db:
        cleared = clear_state(db, found.state_id, user())
    emit_one(cleared, as_json)
    if cleared.open_run_id:
        warn(f"The run {cleared.open_run_id} goes on with what it read. Its changes are dropped.")


def _find(agent: str, key: str | None) -> "StateDetail":
    from keylane.operations.state.states import show_state, show_state_of

    with database() as db:
        return show_state(db, agent) if key is None else show_state_of(db, agent, key)
