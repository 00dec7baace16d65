"""What every command shares: its common options, and printing as a table or as JSON."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from keylane.printable import printable

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
DirectoryArgument = Annotated[
    Path, typer.Argument(metavar="[DIR]", help="The project folder.", exists=True, file_okay=False)
]

# A longer list is printed as several tables, so that it starts at once and memory stays flat.
TABLE_ROWS = 500
# Into a pipe a row is one line, however long, so that grep finds it whole.
PIPE_WIDTH = 1_000_000


def emit_one(record: Any, as_json: bool) -> None:
    """Print a dict, struct or dataclass: as one JSON line, or a field a line."""
    with _quiet_on_closed_pipe():
        if as_json:
            _print_json(record)
        else:
            _print_fields(_fields(record))


def emit_rows(
    rows: Iterable[Any],
    columns: Sequence[str],
    as_json: bool,
    *,
    empty: str = "None.",
    optional: Sequence[str] = (),
) -> None:
    """Print whole records as JSON lines, or the fields named in `columns` as a table.

    A table leaves out those of the `optional` columns in which it has no value.
    """
    with _quiet_on_closed_pipe():
        if as_json:
            for row in rows:
                _print_json(row)
            return
        remaining = map(_fields, rows)
        page = list(islice(remaining, TABLE_ROWS))
        if not page:
            print(empty, file=sys.stderr)
        while page:
            unused = {name for name in optional if all(row.get(name) is None for row in page)}
            shown = [name for name in columns if name not in unused]
            _print_table(shown, [[row.get(name) for name in shown] for row in page])
            page = list(islice(remaining, TABLE_ROWS))


def emit_line(text: str) -> None:
    """Print one line now, as a command that follows a topic does."""
    with _quiet_on_closed_pipe():
        print(printable(text))


def despite_closed_pipe() -> AbstractContextManager[None]:
    """For what is printed by a command that has yet to act, or to give its exit status."""
    return suppress(typer.Exit)


def warn(text: str) -> None:
    print(f"keylane: {printable(text)}", file=sys.stderr)


def warn_of_no_worker(agents: Sequence[str] = ()) -> None:
    whose = f" for {', '.join(agents)}" if agents else ""
    warn(f"No worker is alive{whose}. Start one with `keylane run` in the project's folder.")


def cell(value: Any) -> str:
    """A JSON value as one line that is safe on a terminal."""
    if value is None:
        return "-"
    as_it_is = isinstance(value, str) and value.strip('"\\') != "-"  # which stands for None
    return printable(value if as_it_is else msgspec.json.encode(value).decode())


def _fields(record: Any) -> dict[str, Any]:
    """The record as JSON has it, so that times and raw JSON read the same in both forms."""
    return msgspec.json.decode(msgspec.json.encode(record), type=dict[str, Any])


def _print_json(record: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")
    sys.stdout.buffer.flush()


def _print_fields(fields: Mapping[str, Any]) -> None:
    """Plain fields first, then a titled table for each list of records."""
    lists = {name: value for name, value in fields.items() if _is_records(value)}
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        if name not in lists:
            print(f"{printable(name):{width}}  {cell(value)}")
    for name, records in lists.items():
        columns = list(dict.fromkeys(column for record in records for column in record))
        print(f"\n{printable(name)}")
        _print_table(columns, [[record.get(each) for each in columns] for record in records])


def _is_records(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(v, dict) for v in value)


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in columns:
        # Ids are copied into the next command, so they are never broken over lines.
        is_id = name.endswith(("_id", "_token"))
        table.add_column(Text(printable(name)), overflow="fold", no_wrap=is_id)
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))
    console = Console(width=None if sys.stdout.isatty() else PIPE_WIDTH)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


@contextmanager
def _quiet_on_closed_pipe() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None
