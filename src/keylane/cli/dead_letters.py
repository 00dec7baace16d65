"""`keylane dead-letters`. These need Kafka alone, and use the index where PostgreSQL has one."""

import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import structs

from keylane.cli.operator import IdArgument, settings, user
from keylane.cli.output import JsonOption, emit_line, emit_one, emit_rows, warn
from keylane.errors import KeylaneError, UsageError
from keylane.messages.api import MAX_TOTAL
from keylane.messages.dead_letters import Content

if TYPE_CHECKING:
    from keylane.operations.letters.settling import Choice
    from keylane.store.database import Database

app = typer.Typer(help="Events, receipts and results that were set aside.", no_args_is_help=True)

ROWS = 100

LetterIds = Annotated[
    list[str] | None, typer.Argument(metavar="[LETTER_ID]...", help="From `list`.")
]
AgentOption = Annotated[str | None, typer.Option(help="Only the letters that concern this agent.")]
AllOption = Annotated[bool, typer.Option("--all", help="Every open letter.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only count the letters.")]
YesOption = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


@app.command("list")
def list_(
    agent: AgentOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Replayed and dismissed letters too.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"At most this many. A table has {ROWS}.")
    ] = None,
    after: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="Go on from the page that gave this.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the open dead letters, oldest first, with their origin and reason."""
    from keylane.operations.letters.marks import cursor_of, parse_cursor, rank_of
    from keylane.operations.letters.shelves import database_if_any, open_shelf, walk

    given, start, agent = settings(), parse_cursor(after), agent and agent.strip()
    columns = ["letter_id", "at", "agents", "topic", "partition", "offset", "reason"]
    columns += ["state"] if everything else []
    empty = f"No {'more ' if after else ''}dead letters{f' concern {agent!r}' if agent else ''}."
    with database_if_any(given) as db, open_shelf(given, db) as shelf:
        letters, last = walk(shelf, agent, settled=everything, after=start), []
        shown = islice(letters, limit or (None if as_json else ROWS))
        emit_rows(((last := [each])[0] for each in shown), columns, as_json, empty=empty)
        if last and shelf.page(agent, everything, rank_of(last[0]), 1):
            total = shelf.count(agent, everything, MAX_TOTAL + 1)
            of = f"{min(total, MAX_TOTAL):,}{'+' if total > MAX_TOTAL else ''}"
            warn(f"The list has {of}. For the next page, add --after {cursor_of(last[0])}")


@app.command()
def show(
    letter_id: IdArgument,
    output: Annotated[
        Path | None, typer.Option(help="Write its bytes to this file, or with - to stdout.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a letter whole: its bytes, its headers, and what became of it."""
    from keylane.operations.letters import whole
    from keylane.operations.letters.shelves import database_if_any

    given = settings()
    with database_if_any(given) as db:
        if output:
            _write(output, whole.fetch(given, db, letter_id)[0].value)
            return
        letter = whole.show_letter(given, db, letter_id)
    fields = structs.asdict(letter)
    if not as_json:
        del fields["preview"], fields["replayed"], fields["whole_key"]
        fields |= {
            "key": _text(letter.whole_key),
            "value": _text(letter.value),
            "headers": [{"name": each.name, "value": _text(each.value)} for each in letter.headers],
        }
    emit_one(fields, as_json)


def _text(content: Content | None) -> str | None:
    if content is None:
        return None
    return f"base64:{content.data}" if content.encoding == "base64" else content.data


def _write(path: Path, value: bytes) -> None:
    try:
        sys.stdout.buffer.write(value) if path == Path("-") else path.write_bytes(value)
    except OSError as error:
        raise KeylaneError(f"Cannot write {path}: {error.strerror}.") from None


@app.command()
def replay(
    letter_ids: LetterIds = None,
    agent: AgentOption = None,
    everything: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Send dead letters again, each once, and say what became of them."""
    from keylane.operations.letters import outcomes, settling
    from keylane.operations.letters.shelves import database_if_any

    given, choice = settings(), _choice("replay", letter_ids, agent, everything)
    tallying = outcomes.Tallying()
    with database_if_any(given) as db:
        if dry_run:
            _show_preview(db, choice, "replayed", as_json)
            return
        if not (letter_ids or yes) and sys.stdin.isatty():
            choice = _confirmed(db, choice, "replayed")
        with settling.replay(given, db, choice, user()) as done:
            replays = map(tallying.add, outcomes.follow(given, db, done))
            shown = replays if as_json else map(outcomes.with_real_runs, replays)
            emit_rows(shown, ("letter_id", "run_ids", "message"), as_json, empty="No dead letters.")
    if (tally := tallying.tally).count > 1:
        warn(tally.message)
    if "sent" in tally.outcomes and db is None:
        warn("Only PostgreSQL knows what becomes of an event. Check KEYLANE_DATABASE_URL.")
    if "left" in tally.outcomes:
        raise typer.Exit(1)


@app.command()
def dismiss(
    letter_ids: LetterIds = None,
    agent: AgentOption = None,
    everything: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Take dead letters off the list. They can still be read, but never replayed."""
    from keylane.operations.letters import settling
    from keylane.operations.letters.shelves import database_if_any

    given, choice = settings(), _choice("dismiss", letter_ids, agent, everything)
    with database_if_any(given) as db:
        if dry_run:
            _show_preview(db, choice, "dismissed", as_json)
            return
        if not (letter_ids or yes):
            choice = _confirmed(db, choice, "dismissed")
        tally = settling.dismiss(given, db, choice, user())
    emit_one(tally, as_json) if as_json else emit_line(tally.message)


@app.command()
def expire(
    dry_run: DryRunOption = False, yes: YesOption = False, as_json: JsonOption = False
) -> None:
    """Have Kafka delete letters once they are KEYLANE_DEAD_LETTER_DAYS old, from now on."""
    from keylane.operations.letters import expiry
    from keylane.operations.letters.shelves import database_if_any, open_shelf

    given = settings()
    with database_if_any(given) as db, open_shelf(given, db) as shelf:
        due = expiry.count_due(shelf, given.dead_letter_days)
    days, now = f"{given.dead_letter_days:g} days", expiry.read_expiry(given).retention
    kept = "for ever" if now is None else f"for {now.total_seconds() / 86400:g} days"
    message = f"Letters are kept {kept}. Open letters older than {days}, which would go: {due:,}."
    if not dry_run:
        if due and not yes:
            _ask(message)
        expiry.set_expiry(given, given.dead_letter_days)
        message = f"Letters now expire after {days}. Open letters that are older, and go: {due:,}."
    report = {"days": given.dead_letter_days, "count": due, "dry_run": dry_run, "message": message}
    emit_one(report, as_json) if as_json else emit_line(message)


def _choice(verb: str, letter_ids: list[str] | None, agent: str | None, every: bool) -> "Choice":
    from keylane.operations.letters.settling import Choice

    if bool(letter_ids) == bool(every or agent):
        raise UsageError(f"Either name the letters to {verb}, or give --all or --agent.")
    return Choice(letter_ids or None, agent and agent.strip())


def _show_preview(db: "Database | None", choice: "Choice", action: str, as_json: bool) -> None:
    from keylane.operations.letters.settling import preview

    tally = preview(settings(), db, choice, action)
    emit_one(tally, as_json) if as_json else emit_line(tally.message)


def _confirmed(db: "Database | None", choice: "Choice", action: str) -> "Choice":
    """Without the letters that come while the person thinks."""
    from keylane.operations.letters.marks import parse_cursor
    from keylane.operations.letters.settling import preview

    if (tally := preview(settings(), db, choice, action)).count:
        _ask(tally.message)
    return choice._replace(through=parse_cursor(tally.through))


def _ask(message: str) -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"{message} Nothing was changed. Add --yes to go ahead.")
    typer.confirm(f"{message} Go ahead?", abort=True, err=True)
