"""`keylane health`: verdicts from Kafka, or from a file of receipts."""

import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, get_args

import msgspec
import typer

from keylane.cli.operator import settings
from keylane.cli.output import JsonOption, emit_line, emit_one, emit_rows
from keylane.errors import Conflict, KeylaneError, NotFound, UsageError
from keylane.jsonlines import describe, read_lines
from keylane.messages.receipts import Time
from keylane.messages.verdicts import NEEDS_PERSON, Verdict, VerdictName
from keylane.printable import printable

COLUMNS = ["workflow_id", "run_id", "verdict", "reason", "action"]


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
        str | None, typer.Option(metavar="NAME", help="Acknowledge the run's verdict as NAME.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how runs are doing, why, and what is safe to do."""
    if verdict is not None and verdict not in get_args(VerdictName):
        raise UsageError(f"--verdict must be one of: {', '.join(get_args(VerdictName))}.")
    if now is not None and receipts is None:
        raise UsageError("--now needs --receipts: live verdicts are judged at the present time.")
    if receipts is not None and follow:
        raise UsageError("--follow reads Kafka, so it cannot be used with --receipts.")
    if acknowledge is not None and (run_id is None or follow or receipts or verdict):
        raise UsageError("--acknowledge needs a RUN_ID, and takes no other option but --json.")

    # A run is looked up whatever its verdict, to tell a wrong id from another verdict.
    def wanted(each: Verdict) -> bool:
        if run_id is not None and each.run_id != run_id:
            return False
        return verdict in (None, each.verdict) or (run_id is not None and not follow)

    def show(found: Sequence[Verdict]) -> None:
        if run_id is not None and not found:
            raise NotFound(f"No verdict for run {printable(run_id)}.")
        _show([each for each in found if verdict in (None, each.verdict)], run_id, as_json)

    if receipts is not None:
        found, bad_lines = _judge_file(receipts, _moment(now))
        show([each for each in found if wanted(each)])
        if bad_lines:
            raise KeylaneError(f"The verdicts leave out {bad_lines} unusable line(s).")
    elif follow:
        _follow(wanted, as_json)
    elif acknowledge is not None:
        show(_acknowledge(wanted, acknowledge))
    else:
        from keylane.health.published import VerdictReader

        show(VerdictReader(settings(), wanted).current())


def _show(verdicts: Sequence[Verdict], run_id: str | None, as_json: bool) -> None:
    if run_id is not None and len(verdicts) == 1 and not as_json:
        fields = msgspec.to_builtins(verdicts[0])
        del fields["v"]
        evidence = fields.pop("evidence")
        emit_one(fields | evidence, as_json)
        return
    acknowledged = ["acknowledged_by"] if any(each.acknowledged_by for each in verdicts) else []
    emit_rows(verdicts, COLUMNS + acknowledged, as_json, empty="No verdicts.")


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


def _follow(wanted: Callable[[Verdict], bool], as_json: bool) -> None:
    from keylane.health.published import VerdictReader

    published = VerdictReader(settings(), wanted)
    for verdicts in (published.current(), published.changes()):
        for each in verdicts:
            if as_json:
                emit_one(each, as_json)
                continue
            by = f" (acknowledged by {each.acknowledged_by})" if each.acknowledged_by else ""
            emit_line(
                f"{each.at:%Y-%m-%dT%H:%M:%SZ}  {each.workflow_id}  {each.run_id}  "
                f"{each.verdict}{by}: {each.reason}"
            )


def _acknowledge(wanted: Callable[[Verdict], bool], by: str) -> list[Verdict]:
    from keylane.health.published import VerdictReader
    from keylane.receipts import Receipts

    found = VerdictReader(settings(), wanted).current()
    alarms = [each for each in found if each.verdict in NEEDS_PERSON]
    if found and not alarms:
        raise Conflict(f"The run's verdict is {found[0].verdict}, which needs no person.")
    if len(alarms) > 1:
        workflows = ", ".join(printable(each.workflow_id) for each in alarms)
        raise Conflict(f"Several workflows have this run id: {workflows}. Use keylane.receipts.")
    with Receipts(settings()) as receipts:
        for each in alarms:
            receipts.run(each.workflow_id, each.run_id).acknowledge(each.verdict, by=by)
            each.acknowledged_by = by
    return alarms
