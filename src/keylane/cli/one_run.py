"""`keylane runs`: seeing one run, and acting on runs that are named by id."""

import sys
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from msgspec import structs

from keylane.cli.operator import (
    PAGE,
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
from keylane.cli.previews import DryRun, preview_named
from keylane.errors import NotFound
from keylane.messages.audit import ConversationLine
from keylane.messages.results import TokenUsage
from keylane.messages.run_change import BulkChange, RunChange
from keylane.messages.runs import ChildStatus, ChildSummary
from keylane.printable import printable

app = typer.Typer()

RunIds = Annotated[list[str], typer.Argument(metavar="ID...")]
MAX_OUTCOMES = MAX_CHILDREN = 20
_SOMETIMES = "key", "answered_by", "due_at", "ended_at", "error"
OfChild = StrEnum("OfChild", list(get_args(ChildStatus)))  # type: ignore[misc]
_COLUMNS = ["run_id", "agent_name", "status"]


@app.command()
def show(run_id: IdArgument, as_json: JsonOption = False) -> None:
    """Show a run: its family, context, conversation, steps, effects, waits and history."""
    from keylane.operations.audit import show_run
    from keylane.operations.finding.children import list_children

    with database() as db:
        try:
            run = show_run(db, once_arrived(db, run_id))
        except NotFound as error:
            from keylane.operations.letters.shelves import explain_missing_run

            raise NotFound(explain_missing_run(settings(), run_id) or str(error)) from None
        shown = list_children(db, run.run_id, limit=MAX_CHILDREN) if run.children else []
    fields = structs.asdict(run)
    tracebacks = [] if as_json else fields.pop("tracebacks")
    conversation = [] if as_json else fields.pop("conversation")
    emit_one(fields, as_json)
    if shown and not as_json:
        _emit_children(run.run_id, shown, sum(run.children.values()))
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


def _emit_children(parent: str, shown: list[ChildSummary], total: int) -> None:
    emit_line("")
    emit_line("children")
    emit_rows(shown, ChildSummary.__struct_fields__, False, optional=_SOMETIMES)
    if total > len(shown):
        emit_line(f"The first {len(shown)} of {total:,}. See `keylane runs children {parent}`.")


@app.command()
def children(
    run_id: IdArgument,
    status: Annotated[OfChild | None, typer.Option(help="Only those with this status.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List a run's children, oldest first, with those that are delayed or were refused."""
    from keylane.operations.finding.children import list_children
    from keylane.operations.runs import find

    wanted: Any = status and status.value
    with database() as db:
        parent = find(db, once_arrived(db, run_id)).run_id
        rows = paged(
            lambda last: list_children(db, parent, status=wanted, after=last, limit=PAGE), "run_id"
        )
        columns = ChildSummary.__struct_fields__
        emit_rows(rows, columns, as_json, empty="No such child.", optional=_SOMETIMES)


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
    def act(run_ids: RunIds, dry_run: DryRun = False, as_json: JsonOption = False) -> None:
        (preview_named if dry_run else act_on_named)(action, run_ids, as_json)


_add_command("reopen", "Run completed runs that did not deliver again, each as a linked run.")
_add_command("recheck", "Run the deliverable checks of completed runs again.")
_add_command("recover", "Cut off a stuck run's calls and resume it from its record. Once per run.")


def act_on_named(
    action: Any, run_ids: list[str], as_json: bool, function: str | None = None
) -> None:
    from keylane.operations.actions import act_on_runs

    with database() as db:
        arrived = (once_arrived(db, run_id) for run_id in run_ids)
        done = act_on_runs(db, arrived, action, user(), function)
    emit_changes(done, action, as_json)


def emit_changes(done: BulkChange, action: str, as_json: bool) -> None:
    """Waits a moment for their outcomes, so call it with no connection open."""
    from keylane.operations.standing.outcomes import await_outcomes

    changes = await_outcomes(database, action, done.items)
    for each in done.refused:
        warn(each.error)
    if done.items or not done.refused:
        linked = ["retry_of"] if action in ("retry", "reopen") else []
        emit_rows(changes, _COLUMNS + linked, as_json, empty="No runs.")
    for line in [] if as_json else _outcomes(changes):
        print(printable(line), file=sys.stderr)
    if done.refused:
        raise typer.Exit(1)


def _outcomes(changes: list[RunChange]) -> list[str]:
    if len(changes) <= 1:
        return [change.message or "" for change in changes]
    counts = Counter(str(change.outcome).replace("_", " ") for change in changes)
    notable = [each for each in changes if not each.ok]
    lines = [f"{each.run_id}: {each.message}" for each in notable[:MAX_OUTCOMES]]
    total = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    return [*lines, f"Outcomes: {total}." + " --json has each." * (len(notable) > len(lines))]
