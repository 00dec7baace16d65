"""`keylane runs`."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from keylane.cli.operator import (
    PAGE,
    AgentOption,
    IdArgument,
    artifacts,
    database,
    once_arrived,
    paged,
    settings,
    user,
)
from keylane.cli.output import (
    JsonOption,
    cell,
    emit_line,
    emit_one,
    emit_rows,
    warn,
    warn_of_no_worker,
)
from keylane.errors import KeylaneError, NotFound, UsageError
from keylane.messages.audit import ConversationLine
from keylane.messages.results import TokenUsage
from keylane.messages.runs import BulkChange

app = typer.Typer(help="See runs, and act on them.", no_args_is_help=True)

Status = StrEnum("Status", "queued running waiting quarantined completed failed cancelled")
RunIds = Annotated[list[str], typer.Argument(metavar="ID...")]
SomeRunIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
EveryOption = Annotated[
    str | None, typer.Option("--agent", help="Every quarantined run of this agent.")
]
TABLE_LIMIT = 100
_COLUMNS = ["run_id", "agent_name", "status"]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@app.command("list")
def list_(
    agent: AgentOption = None,
    status: Status | None = None,
    key: Annotated[str | None, typer.Option(help="Only the runs with this key.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {TABLE_LIMIT}, or all with --json.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    from keylane.operations.runs import list_runs

    most = limit or (None if as_json else TABLE_LIMIT)
    filters: dict[str, Any] = {"agent": agent, "status": status and status.value, "key": key}
    size = min(most or PAGE, PAGE)
    with database() as db:
        runs = paged(lambda last: list_runs(db, **filters, before=last, limit=size), "run_id")
        columns = [*_COLUMNS, "key", "created_at", "error"]
        emit_rows(islice(runs, most), columns, as_json, empty="No runs.")
        if not limit and next(runs, None):
            print(f"These are the newest {most}. --limit shows more.", file=sys.stderr)


@app.command()
def show(run_id: IdArgument, as_json: JsonOption = False) -> None:
    """Show a run: its context, conversation, steps, effects, waits, history and tracebacks."""
    from keylane.operations.audit import show_run

    with database() as db:
        try:
            run = show_run(db, once_arrived(db, run_id))
        except NotFound as error:
            raise NotFound(_dead_letter_cause(run_id) or str(error)) from None
    fields = structs.asdict(run)
    tracebacks = [] if as_json else fields.pop("tracebacks")
    conversation = [] if as_json else fields.pop("conversation")
    emit_one(fields, as_json)
    if conversation:
        emit_line("")
        emit_line("conversation")
    for line in conversation:
        _emit_said(line)
    for each in tracebacks:
        emit_line("")
        emit_line(each.source if each.step is None else f"step {each.step}, {each.source}")
        _emit_indented(each.text.split("\n"))
    if run.workers == 0:
        warn_of_no_worker([run.agent_name])


@app.command()
def logs(run_id: IdArgument, as_json: JsonOption = False) -> None:
    """Show what a run's code has logged, from INFO up."""
    from keylane.operations.debugging import run_log

    with database() as db:
        lines = run_log(db, once_arrived(db, run_id))
    if as_json or not lines:
        emit_rows(lines, [], as_json, empty="The run has logged nothing.")
        return
    for line in lines:
        step = "" if line.step is None else f" [{line.step} {line.step_name}]"
        first, *rest = line.text.split("\n")
        emit_line(f"{line.at:%Y-%m-%dT%H:%M:%SZ} {line.level:7} {line.logger}{step} {first}")
        _emit_indented(rest)


def _emit_said(line: ConversationLine) -> None:
    status = None if line.status == "completed" else line.status
    heading = " ".join(filter(None, (f"step {line.step},", line.role, line.name)))
    emit_line(", ".join(filter(None, (heading, status, *_used(line.usage)))))
    if line.arguments is not None:
        _emit_indented([cell(line.arguments)])
    if line.role == "tool" and line.content is not None:
        _emit_indented([f"-> {cell(line.content)}"])
    elif line.content is not None:
        said = line.content
        _emit_indented(said.split("\n") if isinstance(said, str) else [cell(said)])
    _emit_indented([f"file {name}" for name in line.files])
    _emit_indented([f"artifact {line.artifact}"] if line.artifact else [])
    _emit_indented(line.error.split("\n") if line.error else [])


def _used(usage: TokenUsage | None) -> Iterator[str | None]:
    from keylane.journal.usage import dollars

    if usage:
        yield usage.model
        yield f"{usage.input_tokens} in ({usage.cached_tokens} cached)"
        yield f"{usage.output_tokens} out"
        yield None if usage.cost is None else dollars(usage.cost)
        yield None if usage.seconds is None else f"{usage.seconds:g} s"


def _emit_indented(lines: list[str]) -> None:
    for line in lines:
        emit_line(f"  {line}")


def _dead_letter_cause(run_id: str) -> str | None:
    from keylane.operations.dead_letters import find_letter, list_letters, why_no_run

    with suppress(KeylaneError):  # showing a run needs no Kafka
        letters = list_letters(settings()) if re.fullmatch("[0-9a-f]{32}", run_id) else []
        if letter := find_letter(letters, run_id):
            return why_no_run(letter)
    return None


@app.command()
def artifact(
    run_id: IdArgument,
    sha256: Annotated[str, typer.Argument(help="From `show`. Its first digits are enough.")],
    output: Annotated[Path | None, typer.Option(help="Write to this file, not stdout.")] = None,
) -> None:
    """Read a large value or a file that a run has stored."""
    from keylane.operations.audit import find_artifact

    with database() as db:
        found = find_artifact(db, run_id, sha256)
    if output:
        artifacts().copy_to(found, output)
    else:
        sys.stdout.buffer.writelines(artifacts().stream(found))


def _add_command(action: str, description: str) -> None:
    @app.command(action, help=description)
    def act(run_ids: RunIds, as_json: JsonOption = False) -> None:
        _act(action, run_ids, as_json)


@app.command()
def cancel(
    run_ids: RunIds,
    force: Annotated[
        bool, typer.Option("--force", help="Skip a workflow's `except` and `finally` blocks.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Cancel runs. Each ends once its calls have stopped and its workflow's handlers have run."""
    _act("force_cancel" if force else "cancel", run_ids, as_json)


@app.command()
def retry(
    run_ids: SomeRunIds = None,
    agent: Annotated[str | None, typer.Option(help="With --since: this agent's.")] = None,
    since: Annotated[
        str | None, typer.Option(help="A time such as 2026-01-15T12:00:00Z, or an age such as 2h.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Retry failed runs, each as a linked run that repeats no verified effect."""
    from keylane.operations.actions import retry_failed

    if agent and since and not run_ids:
        start = _time(since)
        with database() as db:
            _emit(retry_failed(db, agent, start, user()), "retry", as_json)
    elif agent or since or not run_ids:
        raise UsageError("Either name the runs to retry, or give both --agent and --since.")
    else:
        _act("retry", run_ids, as_json)


_add_command("reopen", "Run completed runs that did not deliver again, each as a linked run.")
_add_command("recheck", "Run the deliverable checks of completed runs again.")
_add_command("recover", "Cut off a stuck run's calls and resume it from its record. Once per run.")


@app.command()
def migrate(
    run_ids: SomeRunIds = None,
    function: Annotated[
        str | None, typer.Option("--with", help="A function in migrations/, such as archive.v2.")
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(help="This agent's quarantined runs, and those that wait on other code."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Let quarantined or waiting runs carry on under the new definition."""
    _decide("migrate", run_ids, agent, as_json, function)


@app.command()
def replan(
    run_ids: SomeRunIds = None, agent: EveryOption = None, as_json: JsonOption = False
) -> None:
    """Start quarantined runs over from their input. They keep their ledger."""
    _decide("replan", run_ids, agent, as_json)


@app.command()
def abort(
    run_ids: SomeRunIds = None, agent: EveryOption = None, as_json: JsonOption = False
) -> None:
    """End quarantined runs as cancelled, with no handler run."""
    _decide("abort", run_ids, agent, as_json)


def _act(action: Any, run_ids: list[str], as_json: bool, function: str | None = None) -> None:
    from keylane.operations.actions import act_on_runs

    with database() as db:
        arrived = (once_arrived(db, run_id) for run_id in run_ids)
        _emit(act_on_runs(db, arrived, action, user(), function), action, as_json)


def _decide(
    choice: Any,
    run_ids: list[str] | None,
    agent: str | None,
    as_json: bool,
    function: str | None = None,
) -> None:
    from keylane.operations.actions import decide_quarantined

    if run_ids and not agent:
        _act(choice, run_ids, as_json, function)
    elif agent and not run_ids:
        with database() as db:
            _emit(decide_quarantined(db, agent, choice, user(), function), choice, as_json)
    else:
        raise UsageError("Either name the runs, or give --agent.")


def _emit(done: BulkChange, action: str, as_json: bool) -> None:
    for each in done.refused:
        warn(each.error)
    if done.items or not done.refused:
        linked = ["retry_of"] if action in ("retry", "reopen") else []
        emit_rows(done.items, _COLUMNS + linked, as_json, empty="No runs.")
    if not as_json and any(each.cancel_requested for each in done.items):
        print("Accepted. A run ends once its calls and handlers have.", file=sys.stderr)
    if done.refused:
        raise typer.Exit(1)


def _time(text: str) -> datetime:
    try:
        if unit := _UNITS.get(text[-1]):
            return datetime.now(UTC) - timedelta(**{unit: float(text[:-1])})
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time
    except (ValueError, OverflowError):
        pass
    raise UsageError(
        f"--since {text} is neither a time with its zone, such as 2026-01-15T12:00:00Z, "
        "nor an age such as 90m, 2h or 1d."
    )
