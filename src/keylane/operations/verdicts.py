"""Verdicts, from their copy in PostgreSQL: lists, counts, recent activity and acknowledgements."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec

from keylane.clock import SECOND, from_datetime, to_datetime
from keylane.errors import Conflict, NotFound, UsageError
from keylane.ids import first_id_at
from keylane.messages.receipts import Acknowledged, receipt_key
from keylane.messages.run_state import RunState
from keylane.messages.verdicts import NEEDS_PERSON, Acknowledgement, Verdict, VerdictName
from keylane.operations.queries import act, as_struct, from_text, now, optimistic, rows_of
from keylane.operations.runs import no_such_run
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

MINUTE = 60 * SECOND
PLAIN_ID = r"[\w.:-]{1,255}"

_is_plain = re.compile(PLAIN_ID, re.ASCII).fullmatch
_CURSOR = re.compile(r"(-?\d{1,18}) ([ -~]+)", re.ASCII)
_END_OF_TIME = 10**18 - 1
_decode = msgspec.json.Decoder(Verdict).decode


class Minute(NamedTuple):
    start: datetime
    ended: int
    backlog: int  # the most runs that were queued at once


def row_id(workflow_id: str, run_id: str) -> str:
    """The run id comes first, so that new rows go to the end of the index."""
    return f"{_indexable(run_id)} {_indexable(workflow_id)}"


def _indexable(name: str) -> str:
    """Another system's id may hold a NUL, or be too long for an index."""
    if _is_plain(name):
        return name
    return "#" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()


def cursor_of(verdict: Verdict) -> str:
    return f"{from_datetime(verdict.at)} {row_id(verdict.workflow_id, verdict.run_id)}"


def list_verdicts(
    db: Database,
    *,
    verdicts: Collection[VerdictName] | None = None,
    acknowledged: bool | None = None,
    run_id: str | None = None,
    before: str | None = None,
    limit: int = 100,
) -> list[Verdict]:
    """Newest first. For the next page, give `cursor_of` the last one as `before`."""
    place = _CURSOR.fullmatch(f"{_END_OF_TIME} ~" if before is None else before)
    if not place:
        raise UsageError("The cursor is not one that this list gave.")
    rows = rows_of(
        db,
        "list_verdicts" if run_id is None else "list_verdicts_of_run",
        verdicts=None if verdicts is None else list(verdicts),
        acknowledged=acknowledged,
        run=_indexable(run_id or ""),
        at=int(place[1]),
        id=place[2],
        limit=limit,
    )
    return [_decode(row.body) for row in rows]


def read_verdicts(db: Database, runs: Iterable[tuple[str, str]]) -> list[Verdict]:
    """Of those (workflow id, run id) pairs that have one."""
    ids = [row_id(*run) for run in runs]
    return [_decode(row.body) for row in rows_of(db, "read_verdicts", ids=ids)]


def count_verdicts(db: Database) -> Counter[str]:
    """Runs by verdict. As in the metrics, an acknowledged one counts as `acknowledged` alone."""
    counts: Counter[str] = Counter()
    for row in rows_of(db, "count_verdicts"):
        counts["acknowledged" if row.acknowledged else row.verdict] += row.runs
    return counts


def verdicts_lag(db: Database) -> bool:
    """Whether a run that came over a minute ago, within the last day, still has no verdict."""
    at = now(db)
    span = {"first": first_id_at(at - 24 * 60 * MINUTE), "last": first_id_at(at - MINUTE)}
    return bool(rows_of(db, "find_unjudged", **span))


def recent_activity(db: Database, minutes: int = 60) -> list[Minute]:
    """Oldest first, up to the present minute."""
    last = now(db) // MINUTE
    stored = {row.minute: row for row in rows_of(db, "read_activity", first=last - minutes + 1)}
    [(backlog,)] = rows_of(db, "read_backlog")
    series = []
    for minute in range(last, last - minutes, -1):
        row, peak = stored.get(minute), backlog
        if row and row.peak_backlog is not None:
            peak, backlog = row.peak_backlog, row.first_backlog
        series.append(Minute(to_datetime(minute * MINUTE), row.ended if row else 0, peak))
    return series[::-1]


def run_states(db: Database, verdicts: Iterable[Verdict]) -> dict[tuple[str, str], RunState]:
    """Of those runs that are Keylane's own, by workflow id and run id."""
    states = _states(db, [verdict.run_id for verdict in verdicts if _is_plain(verdict.run_id)])
    return {(state.agent_name, state.run_id): state for state in states}


def run_state(db: Database, run_id: str) -> RunState:
    if state := next(_states(db, [run_id]), None):
        return state
    raise no_such_run(run_id)


def _states(db: Database, ids: list[str]) -> Iterator[RunState]:
    for row in rows_of(db, "read_run_states", ids=ids):
        effects = [{"operation_id": name, **from_text(detail)} for name, detail in row.effects]
        yield as_struct(RunState, row, unknown_effects=effects)


@optimistic
def acknowledge(
    db: Database, workflow_id: str, run_id: str, seen: VerdictName, by: str
) -> Acknowledgement:
    """Say that a person has seen this verdict. The aggregator then marks it."""
    id = row_id(workflow_id, run_id)
    if not (rows := rows_of(db, "read_acknowledgement", id=id)):
        raise NotFound("There is no verdict for that workflow id and run id.")
    verdict = _decode(rows[0].body)
    if verdict.verdict != seen:
        raise Conflict(f"The run's verdict is now {verdict.verdict}, not {seen}.")
    if seen not in NEEDS_PERSON:
        raise Conflict(f"The run's verdict is {seen}, which needs no person.")
    if earlier := verdict.acknowledged_by or rows[0].pending_by:
        raise Conflict(f"The verdict was already acknowledged, by {earlier}.")
    at = max(to_datetime(now(db)), verdict.at)
    receipt = Acknowledged(v=1, workflow_id=workflow_id, run_id=run_id, at=at, verdict=seen, by=by)
    outgoing = "health", receipt_key(workflow_id, run_id), msgspec.json.encode(receipt)
    act(
        db, "acknowledge_verdict", id=id, by=by, body=rows[0].body, record=outbox_record([outgoing])
    )
    return Acknowledgement(workflow_id, run_id, seen, by)
