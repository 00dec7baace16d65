"""`keylane send`."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keylane.cli.output import JsonOption, emit_line, emit_rows
from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.printable import printable

if TYPE_CHECKING:
    from keylane.messages.results import Result
    from keylane.operations.following import Follower
    from keylane.settings import Settings


def send(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")],
    event: Annotated[
        str | None, typer.Argument(metavar="[JSON]", help="One event. By default, {}.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="A JSON Lines file of events, or - for standard input.", allow_dash=True),
    ] = None,
    event_id: Annotated[
        str | None, typer.Option(help="Events with the same id and key are one run.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Print the results, not the ids.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Submit events to an agent, and print their run ids or results."""
    from keylane.operations.events import Sender
    from keylane.operations.following import Follower
    from keylane.settings import load_settings

    if event is not None and file:
        raise UsageError("Give one event or --file, not both.")
    settings = load_settings()
    settings.kafka_client()
    doubtful = _check_agent(settings, agent, need_database=wait)
    sender = Sender(settings)

    def batches() -> Iterator[list[str]]:
        if file:
            yield from _counted(sender.send_file(agent, file, event_id))
        else:
            yield [sender.send(agent, os.fsencode("{}" if event is None else event), event_id)]

    if wait or (event_id and settings.database_url):
        with closing(Follower(settings, _note)) as follower:
            run_ids = [run_id for batch in batches() for run_id in batch]
            if wait:
                _print_results(follower, run_ids, as_json)
            else:
                _print_ids(agent, [_real_id(follower, run_id) for run_id in run_ids], as_json)
    elif doubtful:
        with closing(Follower(settings, _note)) as follower:
            run_ids = [run_id for batch in batches() for run_id in batch]
            if run_ids:
                _real_id(follower, run_ids[0], "become a dead letter")
            _print_ids(agent, run_ids, as_json)
    else:
        # Printed last: if the reader is `head`, its leaving must not cut the sending short.
        _print_ids(agent, [run_id for batch in batches() for run_id in batch], as_json)


def _check_agent(settings: "Settings", agent: str, need_database: bool) -> bool:
    """An agent is known if it is deployed, or this folder is about to deploy it.

    Returns whether workers run without it, for then the router may lack it too.
    """
    from keylane.operations.recipients import Recipients, recipients
    from keylane.store.database import DatabaseRefused, connect

    known, in_folder = Recipients(), list[str]()
    try:
        with connect(settings) as db:
            known = recipients(db)
    except KeylaneError as error:
        # Sending needs Kafka alone, and a database that is not set up yet soon may be.
        if need_database and isinstance(error, UsageError | Unreachable | DatabaseRefused):
            raise
    if agent not in known.current:
        from keylane.project.loader import load_project

        with suppress(KeylaneError):
            in_folder += load_project(settings.directory).agents
    known.check(agent, in_folder)
    return known.running and agent not in known.current


def _counted(batches: Iterable[list[str]]) -> Iterator[list[str]]:
    sent = 0
    try:
        for batch in batches:
            sent += len(batch)
            yield batch
    except Unreachable as error:
        raise Unreachable(
            f"{error} The first {sent} events were sent; more may have been."
        ) from None
    if not sent:
        _note("The file holds no events.")


def _real_id(follower: "Follower", run_id: str, doubt: str = "prove to be a duplicate") -> str:
    found = follower.real_id(run_id)
    if isinstance(found, tuple):
        raise KeylaneError(f"The event became a dead letter: {printable(found.reason)}")
    if found is None:
        _note(f"The event is sent but not admitted yet, so it may still {doubt}.")
    return found or run_id


def _print_ids(agent: str, run_ids: list[str], as_json: bool) -> None:
    if as_json:
        emit_rows(({"run_id": run_id, "agent_name": agent} for run_id in run_ids), (), as_json)
    else:
        for run_id in run_ids:
            emit_line(run_id)


def _print_results(follower: "Follower", run_ids: list[str], as_json: bool) -> None:
    completed = 0

    def results() -> Iterator["Result"]:
        nonlocal completed
        for end in follower.results(run_ids):
            if isinstance(end, tuple):
                _note(f"The event {end.run_id} became a dead letter: {end.reason}")
            else:
                completed += end.status == "completed"
                yield end

    emit_rows(results(), ("run_id", "status", "output", "error"), as_json, empty="No results.")
    if completed < len(run_ids):
        raise typer.Exit(1)


def _note(text: str) -> None:
    print(f"keylane: {printable(text)}", file=sys.stderr)
