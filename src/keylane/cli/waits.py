"""`keylane approvals`, `signal` and `effects`."""

import os
import sys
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
from keylane.cli.output import JsonOption, emit_one, emit_rows, warn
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

    columns = ["resume_token", "agent_name", "key", "owner", "deadline", "message", "tool"]
    columns += ["arguments", "defaults"]
    with database() as db:
        rows = paged(
            lambda last: waits.list_approvals(db, agent=agent, owner=owner, after=last, limit=PAGE),
            "cursor",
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
    run_id: IdArgument,
    name: str,
    value: JsonArgument = None,
    token: Annotated[
        str | None,
        typer.Option(help="Answer only the wait with this resume token, from `keylane runs show`."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a run a signal. It is kept until the run waits for it."""
    from keylane.operations import waits

    with database() as db:
        once_arrived(db, run_id)
        sent = waits.signal(db, artifacts(), run_id, name, _bytes(value), user(), token=token)
        emit_one(sent, as_json)


@effects.command("list")
def list_effects(agent: AgentOption = None, as_json: JsonOption = False) -> None:
    """List the unknown effects. `keylane runs show` has all the effects of one run."""
    from keylane.operations import waits

    with database() as db:
        rows = paged(
            lambda last: waits.list_effects(db, agent=agent, after=last, limit=PAGE), "cursor"
        )
        columns = ["resume_token", "operation_id", "run_id", "agent_name", "key", "target"]
        columns += ["state", "attempt", "not_happened_by", "error"]
        emit_rows(rows, columns, as_json, empty="No unknown effects.")


@effects.command()
def resolve(
    effect_id: Annotated[
        str,
        typer.Argument(
            metavar="TOKEN",
            help="The resume token of the attempt that you looked into. "
            "Its operation id does too, but only once with --not-happened.",
        ),
    ],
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
    from keylane.messages.waits import NULL_RESULT
    from keylane.operations import waits

    if happened == not_happened or (not_happened and (result, context) != (None, None)):
        raise UsageError("Give either --happened, with an optional result, or --not-happened.")
    with database() as db:
        if happened and result is None and waits.awaits_result(db, effect_id):
            warn(NULL_RESULT)
            if sys.stdin.isatty() and sys.stderr.isatty():
                typer.confirm("Go on without a result?", abort=True, err=True)
        effect = waits.resolve_effect(
            db, artifacts(), effect_id, happened, _bytes(result), user(), _bytes(context)
        )
        emit_one(effect, as_json)


def _bytes(argument: str | None) -> bytes | None:
    return None if argument is None else os.fsencode(argument)
