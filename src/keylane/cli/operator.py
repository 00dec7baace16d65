"""What the operator's commands share. They import the runtime late, so that `--help` is quick."""

import getpass
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from keylane.errors import Conflict, UsageError
from keylane.printable import printable

if TYPE_CHECKING:
    from keylane.artifacts.store import Artifacts
    from keylane.settings import Settings
    from keylane.store.database import Database

Item = TypeVar("Item")
AgentOption = Annotated[str | None, typer.Option(help="Only this agent's.")]
IdArgument = Annotated[str, typer.Argument(metavar="ID")]

PAGE = 1000
# An id that `keylane send` has just printed is still on its way through Kafka.
ARRIVAL_SECONDS = 10


def settings(directory: Path = Path()) -> "Settings":
    from keylane.settings import load_settings

    return load_settings(directory)


def database() -> AbstractContextManager["Database"]:
    from keylane.store.database import connect

    return connect(settings())


def artifacts() -> "Artifacts":
    from keylane.artifacts.store import Artifacts

    return Artifacts(settings())


def user() -> str:
    try:
        return printable(getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def confirm(yes: bool, question: str, otherwise: str) -> None:
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(f"{otherwise}: there is no terminal to ask on. Give --yes.")
    if not typer.confirm(question, err=True):
        raise Conflict(f"{otherwise}.")


def once_arrived(db: "Database", run_id: str) -> str:
    """Waits for a recent id to name a run, and returns the same id."""
    from keylane.clock import SECOND, now
    from keylane.ids import first_id_at
    from keylane.operations.runs import resolve_ids

    def recent() -> bool:
        return first_id_at(now() - ARRIVAL_SECONDS * SECOND) < run_id < first_id_at(now() + SECOND)

    while recent() and not resolve_ids(db, [run_id]):
        time.sleep(0.05)
    return run_id


def paged(fetch: Callable[[str | None], list[Item]], cursor: str) -> Iterator[Item]:
    page = fetch(None)
    while page:
        yield from page
        page = fetch(getattr(page[-1], cursor))
