"""`keylane health`: verdicts from Kafka, or from a file of receipts."""

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Annotated, get_args

import msgspec
import typer

from keylane.cli.acknowledge import acknowledge_all
from keylane.cli.operator import settings
from keylane.cli.output import JsonOption, emit_line, emit_one, emit_rows, warn
from keylane.errors import Conflict, KeylaneError, NotFound, UsageError
from keylane.jsonlines import describe, read_lines
from keylane.messages.receipts import Time
from keylane.messages.verdicts import ACKNOWLEDGEABLE, Listed, Verdict
from keylane.printable import printable

COLUMNS = ["workflow_id", "run_id", "verdict", "reason", "action"]
NAMES = [*get_args(Listed)]
ROWS = 100
_WHERE_SET = "acknowledged_by", "resolved_by"


def health(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN_ID]", help="Only this run.")] = None,
    verdict: Annotated[str | None, typer.Option(help="Only runs with this verdict.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on to print changes.")] = False,
    receipts: Annotated[
        Path | None, typer.Option(help="Judge a JSON Lines file of receipts, with no service.")
    ] = None,
    now: Annotated[
        str | None, typer.Option(metavar="TIME", help="Judge the file at this RFC 3339 time.")
    ] = None,
    acknowledge: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Acknowledge the run, or all with --verdict, as NAME."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="With --verdict and --acknowledge: only count them.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"Only the newest this many. A table has {ROWS}.")
    ] = None,
    before: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="Go on from the page that gave this.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how runs are doing, why, and what is safe to do."""
    if verdict is not None and verdict not in NAMES:
        raise UsageError(f"--verdict must be one of: {', '.join(NAMES)}.")
    if now is not None and receipts is None:
        raise UsageError("--now needs --receipts: live verdicts are judged at the present time.")
    if receipts is not None and follow:
        raise UsageError("--follow reads Kafka, so it cannot be used with --receipts.")
    if acknowledge is not None and ((run_id is None) == (verdict is None) or follow or receipts):
        raise UsageError(
            "--acknowledge needs a RUN_ID or else --verdict, and neither --follow nor --receipts."
        )
    if dry_run and (acknowledge is None or verdict is None):
        raise UsageError("--dry-run needs --acknowledge and --verdict.")
    if (limit or before) and (run_id or follow or receipts or acknowledge):
        raise UsageError("--limit and --before page the list, so they go only with --verdict.")

    # A run is looked up whatever its verdict, to tell a wrong id from another verdict.
    def show(found: Sequence[Verdict]) -> None:
        if run_id is not None and not found:
            raise NotFound(f"No verdict for run {printable(run_id)}.")
        _show([each for each in found if verdict in (None, each.listed_as)], run_id, as_json)

    if receipts is not None:
        found, bad_lines = _judge_file(receipts, _moment(now))
        show([each for each in found if run_id in (None, each.run_id)])
        if bad_lines:
            raise KeylaneError(f"The verdicts leave out {bad_lines} unusable line(s).")
    elif follow:
        _follow(run_id, verdict, as_json)
    elif acknowledge is not None and verdict is not None:
        acknowledge_all(verdict, acknowledge, dry_run, as_json)
    elif run_id is not None:
        from keylane.operations.current_verdicts import verdicts_of_run

        found = verdicts_of_run(settings(), run_id)
        if not found and run_id.endswith(":overdue"):
            found = [each for each in _overdue_ticks() if each.run_id == run_id]
        show(found if acknowledge is None else _acknowledge(found, acknowledge))
    else:
        _list(verdict, limit or (None if as_json else ROWS), before, as_json)


def _list(verdict: str | None, limit: int | None, before: str | None, as_json: bool) -> None:
    from keylane.operations.current_verdicts import every_verdict, newest_verdicts

    ticks = _overdue_ticks() if verdict in (None, "stuck") and before is None else []
    if limit is None:
        emit_rows(_with(every_verdict(settings(), verdict, before), ticks), COLUMNS, as_json)
        return
    page = newest_verdicts(settings(), verdict, before, limit)
    _show([*_with(page.items, ticks)], None, as_json)
    if page.next is not None:
        cursor = shlex.quote(page.next)
        warn(f"The list has {page.total:,}. For the older ones, add --before {cursor}")


def _overdue_ticks() -> list[Verdict]:
    """With every node down, only PostgreSQL knows of them."""
    from keylane.operations.letters.shelves import database_if_any
    from keylane.operations.schedules.listing import overdue_verdicts

    with database_if_any(settings(), "locate_schedules") as db:
        return overdue_verdicts(db) if db else []


def _with(published: Iterable[Verdict], ticks: list[Verdict]) -> Iterator[Verdict]:
    unpublished = {each.run_id: each for each in ticks}
    for each in published:
        unpublished.pop(each.run_id, None)
        yield each
    yield from unpublished.values()


def _show(verdicts: Sequence[Verdict], run_id: str | None, as_json: bool) -> None:
    if run_id is not None and len(verdicts) == 1 and not as_json:
        fields = msgspec.to_builtins(verdicts[0])
        del fields["v"]
        evidence = fields.pop("evidence")
        emit_one(fields | evidence, as_json)
        return
    more = [name for name in _WHERE_SET if any(getattr(each, name) for each in verdicts)]
    emit_rows(verdicts, COLUMNS + more, as_json, empty="No verdicts.")


def _moment(text: str | None) -> datetime:
    if text is None:
        return datetime.now(UTC)
    try:
        moment: datetime = msgspec.convert(text.strip(), Time)
        return moment.astimezone(UTC)
    except (msgspec.ValidationError, OverflowError):
        raise UsageError("--now must be a time with a zone, like 2026-01-15T12:00:00Z.") from None


def _judge_file(path: Path, now: datetime) -> tuple[list[Verdict], int]:
    from keylane.health.report import judge
    from keylane.messages.reading import BadReceipt, read_receipt

    receipts, bad_lines = [], 0
    for number, line in read_lines(path):
        try:
            receipts.append(read_receipt(line))
        except BadReceipt as error:
            bad_lines += 1
            print(printable(f"{describe(path)}, line {number}: {error}"), file=sys.stderr)
    return judge(receipts, now), bad_lines


def _follow(run_id: str | None, verdict: str | None, as_json: bool) -> None:
    from keylane.health.published import read_published

    with read_published(settings(), run_id, verdict) as published:
        for each in chain(published.current(), published.changes()):
            if as_json:
                emit_one(each, as_json)
                continue
            by = f" (acknowledged by {each.acknowledged_by})" if each.acknowledged_by else ""
            by += f" (resolved by {each.resolved_by})" if each.resolved_by else ""
            emit_line(
                f"{each.at:%Y-%m-%dT%H:%M:%SZ}  {each.workflow_id}  {each.run_id}  "
                f"{each.verdict}{by}: {each.reason}"
            )


def _acknowledge(found: list[Verdict], by: str) -> list[Verdict]:
    from keylane.receipts import Receipts

    alarms = [each for each in found if each.listed_as in ACKNOWLEDGEABLE]
    if found and not alarms:
        raise Conflict(f"The run's verdict is {found[0].listed_as}, which needs no person.")
    if len(alarms) > 1:
        workflows = ", ".join(printable(each.workflow_id) for each in alarms)
        raise Conflict(f"Several workflows have this run id: {workflows}. Use keylane.receipts.")
    with Receipts(settings()) as receipts:
        for each in alarms:
            receipts.run(each.workflow_id, each.run_id).acknowledge(each.verdict, by=by)
            each.acknowledged_by = by
    return alarms
