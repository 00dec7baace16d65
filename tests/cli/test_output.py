"""What commands print."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from keylane.cli.output import TABLE_ROWS, emit_one, emit_rows
from keylane.printable import printable

AWKWARD = "[red]é[/red] :smile: \x1b[2J\n\u202e"
ESCAPED = "[red]é[/red] :smile: \\x1b[2J\\n\\u202e"


class Row(msgspec.Struct):
    key: str
    at: datetime = datetime(2030, 1, 2, tzinfo=UTC)
    error: str | None = None


@given(st.text(st.characters()))
def test_any_text_becomes_one_printable_line(text):
    assert printable(text).isprintable()
    assert printable(printable(text)) == printable(text)


def test_a_table_shows_users_text_as_text(capsys):
    emit_rows([Row(AWKWARD)], ["at", "error", "key"], as_json=False)

    assert capsys.readouterr().out.splitlines() == [
        "at                    error  key",
        f"2030-01-02T00:00:00Z  -      {ESCAPED}",
    ]


def test_a_table_tells_a_dash_from_no_value(capsys):
    emit_rows([{"tenant": name} for name in (None, "-", '"-"', "a-")], ["tenant"], as_json=False)

    assert capsys.readouterr().out.split() == ["tenant", "-", '"-"', r'"\"-\""', "a-"]


def test_a_long_list_loses_no_row(capsys):
    keys = [str(number) for number in range(TABLE_ROWS + 1)]

    emit_rows(({"key": key} for key in keys), ["key"], as_json=False)

    assert [line for line in capsys.readouterr().out.split() if line != "key"] == keys


def test_json_lines_hold_whole_records_unchanged(capsys):
    emit_rows([Row(AWKWARD), Row("b")], ["key"], as_json=True)

    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == {"key": AWKWARD, "at": "2030-01-02T00:00:00Z", "error": None}
    assert second["key"] == "b"


def test_an_empty_list_leaves_standard_output_empty(capsys):
    emit_rows([], ["key"], as_json=True)
    emit_rows([], ["key"], as_json=False, empty="No runs.")

    assert capsys.readouterr() == ("", "No runs.\n")


def test_one_record_is_shown_as_fields_and_tables(capsys):
    emit_one({"key": AWKWARD, "steps": [{"n": 1}], "output": {"a": [1]}}, as_json=False)

    assert capsys.readouterr().out.splitlines() == [
        f"key     {ESCAPED}",
        'output  {"a":[1]}',
        "",
        "steps",
        "n",
        "1",
    ]


def test_a_closed_pipe_ends_the_command_quietly():
    program = (
        "import itertools, typer; from keylane.cli.output import emit_rows;"
        "typer.run(lambda: emit_rows(({'n': n} for n in itertools.count()), ['n'], True))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as command:
        assert command.stdout.readline() == b'{"n":0}\n'
        command.stdout.close()
        assert command.stderr.read() == b""
    assert command.returncode == 0


def test_the_command_line_imports_no_client_until_a_command_needs_it():
    program = "import sys, keylane.cli.main; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert not {"confluent_kafka", "psycopg", "fastapi", "uvicorn", "rattler"} & set(loaded)
