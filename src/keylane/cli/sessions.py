"""`keylane sessions`."""

import typer

from keylane.cli.operator import PAGE, AgentOption, IdArgument, artifacts, database, paged
from keylane.cli.output import JsonOption, emit_one, emit_rows

app = typer.Typer(help="See and delete the sessions of LLM agents.", no_args_is_help=True)


@app.command("list")
def list_(agent: AgentOption = None, as_json: JsonOption = False) -> None:
    """List the sessions."""
    from keylane.operations.sessions import list_sessions

    columns = ["session_id", "agent_name", "scope", "key", "runs", "active_at", "expires_at"]
    with database() as db:
        rows = paged(lambda after: list_sessions(db, agent, after, PAGE), "session_id")
        emit_rows(rows, columns, as_json, empty="No sessions.")


@app.command()
def show(session_id: IdArgument, as_json: JsonOption = False) -> None:
    """Show a session's conversation."""
    from keylane.operations.sessions import show_session

    with database() as db:
        emit_one(show_session(db, artifacts(), session_id), as_json)


@app.command()
def delete(session_id: IdArgument, as_json: JsonOption = False) -> None:
    """Delete a session, with its history and cookies. The next run starts a new one."""
    from keylane.operations.sessions import delete_session

    with database() as db:
        emit_one(delete_session(db, session_id), as_json)
