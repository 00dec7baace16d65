"""What the operator's commands share. They import the runtime late, so that `--help` is quick."""

import getpass
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keylane.cli.output import emit_rows
from keylane.printable import printable

if TYPE_CHECKING:
    from keylane.artifacts.store import Artifacts
    from keylane.store.database import Database

Report = dict[str, Any]
AgentOption = Annotated[str | None, typer.Option(help="Only this agent's.")]
RunIds = Annotated[list[str], typer.Argument(metavar="ID...")]

PAGE = 1000
# An id that `keylane send` has just printed is still on its way through Kafka.
ARRIVAL_SECONDS = 10


@contextmanager
def database() -> Iterator["Database"]:
    from keylane.settings import load_settings
    from keylane.store.database import connect

    with connect(load_settings()) as db:
        yield db


def artifacts() -> "Artifacts":
    from keylane.artifacts.store import Artifacts
    from keylane.settings import load_settings

    return Artifacts(load_settings())


def user() -> str:
    try:
        return printable(getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def await_arrival(db: "Database", run_id: str) -> None:
    from keylane.clock import SECOND, now
    from keylane.ids import first_id_at
    from keylane.operations.runs import resolve_ids

    def recent() -> bool:
        return first_id_at(now() - ARRIVAL_SECONDS * SECOND) < run_id < first_id_at(now() + SECOND)

    while recent() and not resolve_ids(db, [run_id]):
        time.sleep(0.05)


def paged(fetch: Callable[[str | None], list[Report]], cursor: str) -> Iterator[Report]:
    page = fetch(None)
    while page:
        yield from page
        page = fetch(page[-1][cursor])


def act_on_each(
    db: "Database",
    run_ids: Sequence[str],
    act: Callable[[str], Report],
    columns: list[str],
    as_json: bool,
) -> None:
    """One run that cannot be acted on does not stop the others, but the command then fails."""
    from keylane.operations.endings import act_on_runs

    def once_arrived(run_id: str) -> Report:
        await_arrival(db, run_id)
        return act(run_id)

    reports, refused = act_on_runs(db, run_ids, once_arrived)
    for _, error in refused:
        print(f"keylane: {printable(str(error))}", file=sys.stderr)
    if reports or not refused:
        emit_rows(reports, columns, as_json, empty="No runs.")
    if refused:
        raise typer.Exit(1)
