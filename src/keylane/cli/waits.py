"""`keylane approvals`, `signal` and `effects`."""

import os
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from keylane.cli.operator import (
    PAGE,
    AgentOption,
    artifacts,
    database,
    once_arrived,
    paged,
    settings,
    user,
)
from keylane.cli.output import JsonOption, emit_one, emit_rows, warn
from keylane.errors import Unreachable, UsageError

if TYPE_CHECKING:
    from keylane.messages.waits import KeySignal

approvals = typer.Typer(help="Approvals that runs wait for.", no_args_is_help=True)
signals = typer.Typer(help="Signals that are kept for keys.", no_args_is_help=True)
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


@approvals.command()
def withdraw(token: str, reason: ReasonOption = None, as_json: JsonOption = False) -> None:
    """Close an approval that blocks no run. Its call is not made, and nobody is told."""
    from keylane.operations import waits

    with database() as db:
        emit_one(waits.withdraw_approval(db, token, user(), reason), as_json)


def _decide(token: str, approved: bool, reason: str | None, as_json: bool) -> None:
    from keylane.operations import waits

    with database() as db:
        emit_one(waits.decide_approval(db, token, approved, user(), reason), as_json)


def signal(
    target: Annotated[
        str, typer.Argument(metavar="ID", help="A run's id, or with --key an agent's name.")
    ],
    name: str,
    value: JsonArgument = None,
    token: Annotated[
        str | None,
        typer.Option(help="Answer only the wait with this resume token, from `keylane runs show`."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="Send it to the run that holds this key, or else the next.")
    ] = None,
    keep_for: Annotated[
        float | None, typer.Option(help="With --key: seconds to keep it for. By default, a day.")
    ] = None,
    event_id: Annotated[
        str | None, typer.Option(help="Signals with the same id and name are sent once.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a signal to a run, or to a key. It is kept until a run waits for it."""
    from keylane.operations import waits
    from keylane.operations.runs import agent_names

    if key is not None:
        if token is not None:
            raise UsageError("--token names a wait of one run, so it does not go with --key.")
        emit_one(_signal_key(target, key, name, _bytes(value), keep_for, event_id), as_json)
        return
    if keep_for is not None:
        raise UsageError("--keep-for needs --key. A run's own signal is kept until the run ends.")
    with database() as db:
        if target in agent_names(db):
            raise UsageError(f"{target} is an agent. To signal one of its keys, give --key.")
        once_arrived(db, target)
        sent = waits.signal(
            db, artifacts(), target, name, _bytes(value), user(), token=token, once=event_id
        )
        emit_one(sent, as_json)


def _signal_key(
    agent: str,
    key: str,
    name: str,
    value: bytes | None,
    keep_for: float | None,
    event_id: str | None,
) -> "KeySignal":
    from keylane.lanes.signals import DEFAULT_KEEP_FOR
    from keylane.operations.events import Sender
    from keylane.operations.signals import sending

    sent, keep_for = None, DEFAULT_KEEP_FOR if keep_for is None else keep_for
    try:
        with database() as db:
            sending.require_keyed(db, agent)
            sender = Sender(settings())
            sent = sending.signal_key(
                sender, agent, key, name, value, user(), keep_for=keep_for, event_id=event_id
            )
            return sending.once_stored(lambda: nullcontext(db), sent)
    except Unreachable:
        if sent is None:
            raise
        return sent  # a failure would have it sent again


@signals.command("list")
def list_kept_signals(
    agent: AgentOption = None,
    key: Annotated[str | None, typer.Option(help="Only this key's. It needs --agent.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the signals for keys that no run has taken yet, oldest first."""
    from keylane.operations.signals.listing import list_kept

    with database() as db:
        rows = paged(
            lambda last: list_kept(db, agent=agent, key=key, after=last, limit=PAGE), "signal_id"
        )
        columns = ["signal_id", "agent_name", "key", "name", "state", "by", "sent_at", "expires_at"]
        emit_rows(rows, columns, as_json, empty="No kept signals.")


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
