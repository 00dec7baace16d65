"""`keylane approvals`, `signal` and `effects`."""

import os
from typing import Annotated

import typer

from keylane.cli.operator import (
    PAGE,
    AgentOption,
    IdArgument,
    artifacts,
    database,
    once_arrived,
    paged,
    user,
)
from keylane.cli.output import JsonOption, emit_one, emit_rows
from keylane.errors import UsageError

approvals = typer.Typer(help="Approvals that runs wait for.", no_args_is_help=True)
effects = typer.Typer(help="Effects whose outcome is unknown.", no_args_is_help=True)

ReasonOption = Annotated[str | None, typer.Option(help="Kept in the audit history.")]
JsonArgument = Annotated[str | None, typer.Argument(metavar="[JSON]")]


@approvals.command("list")
def list_approvals(
    agent: AgentOption = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the open approvals, oldest first."""
    from keylane.operations import waits

    columns = ["resume_token", "agent_name", "owner", "deadline", "message", "tool", "arguments"]
    with database() as db:
        rows = paged(
            lambda last: waits.list_approvals(db, agent=agent, owner=owner, after=last, limit=PAGE),
            "resume_token",
        )
        emit_rows(rows, columns, as_json, empty="No open approvals.")


@approvals.command()
def approve(token: str, reason: ReasonOption = None, as_json: JsonOption = False) -> None:
    """Approve the wait that the token names."""
    _decide(token, True, reason, as_json)


@approvals.command()
def reject(token: str, reason: ReasonOption = None, as_json: JsonOption = False) -> None:
    """Reject the wait that the token names."""
    _decide(token, False, reason, as_json)


def _decide(token: str, approved: bool, reason: str | None, as_json: bool) -> None:
    from keylane.operations import waits

    with database() as db:
        emit_one(waits.decide_approval(db, token, approved, user(), reason), as_json)


def signal(
    run_id: IdArgument, name: str, value: JsonArgument = None, as_json: JsonOption = False
) -> None:
    """Send a run a signal. It is kept until the run waits for it."""
    from keylane.operations import waits

    with database() as db:
        once_arrived(db, run_id)
        emit_one(waits.signal(db, artifacts(), run_id, name, _bytes(value), user()), as_json)


@effects.command("list")
def list_effects(agent: AgentOption = None, as_json: JsonOption = False) -> None:
    """List the unknown effects. `keylane runs show` has all the effects of one run."""
    from keylane.operations import waits

    with database() as db:
        rows = paged(
            lambda last: waits.list_effects(db, agent=agent, after=last, limit=PAGE), "resume_token"
        )
        columns = ["operation_id", "run_id", "agent_name", "target", "state", "error"]
        emit_rows(rows, columns, as_json, empty="No unknown effects.")


@effects.command()
def resolve(
    operation_id: str,
    result: JsonArgument = None,
    happened: Annotated[
        bool,
        typer.Option(
            "--happened", "--stands", help="It did. JSON is what the tool would have returned."
        ),
    ] = False,
    not_happened: Annotated[
        bool,
        typer.Option(
            "--not-happened", "--undone", help="It did not, so the call may be made again."
        ),
    ] = False,
    context: Annotated[
        str | None, typer.Option(metavar="JSON", help="The fields that it set in its context.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what became of an unknown effect, after looking at its destination."""
    from keylane.operations import waits

    if happened == not_happened or (not_happened and (result, context) != (None, None)):
        raise UsageError("Give either --happened, with an optional result, or --not-happened.")
    with database() as db:
        effect = waits.resolve_effect(
            db, artifacts(), operation_id, happened, _bytes(result), user(), _bytes(context)
        )
        emit_one(effect, as_json)


def _bytes(argument: str | None) -> bytes | None:
    return None if argument is None else os.fsencode(argument)
