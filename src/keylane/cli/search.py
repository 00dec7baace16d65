"""`keylane search`."""

import sys
from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any

import typer
from msgspec import structs

from keylane.cli.operator import PAGE, database, paged, settings
from keylane.cli.output import JsonOption, emit_line, emit_rows
from keylane.errors import UsageError

TABLE_LIMIT = 100
_RUN = ["run_id", "agent_name", "status", "key", "created_at"]
_COLUMNS = {
    "run": _RUN,
    "session": ["session_id", "agent_name", "key", "runs", "active_at"],
    "dead_letter": ["letter_id", "state", "agents", "key", "at", "reason"],
    "verdict": ["run_id", "workflow_id", "verdict", "reason"],
}


def search(
    text: Annotated[str, typer.Argument(help="A key, an event id, or a run id or its end.")],
    since: Annotated[
        str | None,
        typer.Option(help="Look for TEXT in the payloads instead, from a time or an age like 2h."),
    ] = None,
    until: Annotated[str | None, typer.Option(help="With --since: up to this time or age.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find runs, sessions and dead letters. The exit status is 1 if there is none."""
    from keylane.operations.letters.index import find_letters
    from keylane.operations.letters.shelves import catch_up_if_possible
    from keylane.operations.search.by_name import Search
    from keylane.operations.search.in_payloads import PayloadSearch

    if until is not None and since is None:
        raise UsageError("--until needs --since.")
    with database() as db:
        found: dict[str, Iterable[Any]]
        if since is None:
            catch_up_if_possible(settings(), db)
            named, columns = Search(db, text), _COLUMNS
            found = {
                "run": paged(lambda last: named.runs(PAGE, last), "run_id"),
                "session": named.sessions(),
                "dead_letter": paged(partial(find_letters, db, named.text, PAGE), "letter_id"),
                "verdict": named.other_systems(),
            }
        else:
            wanted = PayloadSearch.typed(text, since, until)
            columns = _COLUMNS | {"run": [*_RUN, "path"]}
            hits = (hit for _, hit in wanted.runs(db, None) if hit)
            found = {"run": hits, "dead_letter": wanted.letters(settings())}
        emitted = [_emit(kind, items, columns[kind], as_json) for kind, items in found.items()]
    if not any(emitted):
        print("Nothing was found.", file=sys.stderr)
        raise typer.Exit(1)


def _emit(kind: str, items: Iterable[Any], columns: list[str], as_json: bool) -> bool:
    rows = ({"kind": kind, **structs.asdict(each)} for each in items)
    if not (first := next(rows, None)):
        return False
    if not as_json:
        emit_line(f"{kind.replace('_', ' ')}s")
    emit_rows(islice(chain([first], rows), None if as_json else TABLE_LIMIT), columns, as_json)
    if next(rows, None):
        print(f"These are the first {TABLE_LIMIT}. --json gives all.", file=sys.stderr)
    return True
