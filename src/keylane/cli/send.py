"""`keylane send`."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keylane.cli.output import JsonOption, emit_line, emit_rows, warn
from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.messages.dead_letters import Letter
from keylane.messages.results import Result
from keylane.messages.runs import RunRef
from keylane.printable import printable

if TYPE_CHECKING:
    from keylane.operations.following import Follower, Outcome
    from keylane.settings import Settings

NOTICE_SECONDS = 10  # after which the user is told that the command still waits
_warn_once = cache(warn)


def send(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")],
    event: Annotated[
        str | None, typer.Argument(metavar="[JSON]", help="One event. By default, {}.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="Events as JSON or JSON Lines; - is standard input.", allow_dash=True),
    ] = None,
    event_id: Annotated[
        str | None, typer.Option(help="Events with the same id and key are one run.")
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A header, for `_kafka.headers`. Repeatable."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Print the results, not the ids.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Submit events to an agent, and print their run ids or results."""
    from keylane.artifacts.store import Artifacts
    from keylane.operations.dead_letters import NewLetters
    from keylane.operations.events import Sender
    from keylane.operations.following import Follower
    from keylane.settings import load_settings

    if event is not None and file:
        raise UsageError("Give one event or --file, not both.")
    headers = _headers(header or [])
    settings = load_settings()
    settings.kafka_client()
    undeployed = _check_agent(settings, agent, need_database=wait)
    sender = Sender(settings)

    def send_all() -> list[str]:
        if file:
            return _gathered(sender.send_file(agent, file, event_id, headers))
        text = os.fsencode("{}" if event is None else event)
        return [sender.send(agent, text, event_id, headers)]

    may_be_duplicate = event_id and settings.database_url
    if not (wait or may_be_duplicate or undeployed):
        # Printed last: if the reader is `head`, its leaving must not cut the sending short.
        _print_ids(agent, send_all(), as_json)
        return
    artifacts = Artifacts(settings) if wait else None
    with closing(NewLetters(settings)) as letters:  # before sending, so that it misses none
        run_ids = send_all()
        if wait:
            _print_results(settings, Follower(run_ids, letters.find, artifacts), as_json)
            return
        if run_ids:
            risk = "prove to be a duplicate" if may_be_duplicate else "become a dead letter"
            run_ids[0] = _admitted(settings, Follower(run_ids[:1], letters.find), risk)
        _print_ids(agent, run_ids, as_json)


def _headers(options: list[str]) -> dict[str, bytes]:
    from keylane.lanes.headers import to_send

    given = [option.partition("=") for option in options]
    # `Name: value`, as curl takes it, may have an equals sign in its value.
    if not all(equals and ": " not in name for name, equals, _ in given):
        raise UsageError("Give --header as NAME=VALUE, such as ce_type=order.placed.")
    checked = to_send((name.strip(), value) for name, _, value in given)
    return {name: value or b"" for name, value in checked}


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


def _gathered(batches: Iterable[list[str]]) -> list[str]:
    sent = []
    try:
        for batch in batches:
            sent += batch
    except Unreachable as error:
        raise Unreachable(
            f"{error} The first {len(sent)} events were sent; more may have been."
        ) from None
    if not sent:
        warn("The file holds no events.")
    return sent


def _next_outcomes(settings: "Settings", follower: "Follower") -> list["Outcome"]:
    """Empty if there is none within NOTICE_SECONDS."""
    from keylane.artifacts.folder import ArtifactError
    from keylane.store.database import connect

    deadline = time.monotonic() + NOTICE_SECONDS
    while time.monotonic() < deadline:
        try:
            with connect(settings) as db:
                while time.monotonic() < deadline:
                    if outcomes := follower.look(lambda: nullcontext(db)):
                        return outcomes
                    time.sleep(follower.pause)
        except ArtifactError:
            raise
        except KeylaneError as error:  # the events are sent, so an outage is waited out
            _warn_once(str(error))
            time.sleep(1)
    return []


def _admitted(settings: "Settings", follower: "Follower", risk: str) -> str:
    match _next_outcomes(settings, follower):
        case [str(run_id)]:
            return run_id
        case [Letter(reason=reason)]:
            raise KeylaneError(f"The event became a dead letter: {printable(reason)}")
    warn(f"The event is sent but not admitted yet, so it may still {risk}.")
    return follower.remaining[0]


def _print_ids(agent: str, run_ids: list[str], as_json: bool) -> None:
    if as_json:
        emit_rows((RunRef(run_id, agent) for run_id in run_ids), (), as_json)
    else:
        for run_id in run_ids:
            emit_line(run_id)


def _print_results(settings: "Settings", follower: "Follower", as_json: bool) -> None:
    not_completed = len(follower.remaining)

    def results() -> Iterator[Result]:
        nonlocal not_completed
        while follower.remaining:
            if not (outcomes := _next_outcomes(settings, follower)):
                _warn_once(
                    f"Still waiting for {follower.remaining[0]}. If `keylane runs show` does not "
                    "know it, check that every role is running."
                )
            for each in outcomes:
                if isinstance(each, Letter):
                    warn(f"The event {each.run_id} became a dead letter: {each.reason}")
                elif isinstance(each, Result):
                    not_completed -= each.status == "completed"
                    yield each

    emit_rows(results(), ("run_id", "status", "output", "error"), as_json, empty="No results.")
    if not_completed:
        raise typer.Exit(1)
