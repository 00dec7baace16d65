"""Verdicts, from their copy in PostgreSQL: lists, counts and recent activity."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from keylane.clock import SECOND, from_datetime, to_datetime
from keylane.errors import UsageError
from keylane.ids import first_id_at
from keylane.messages.api import MAX_TOTAL
from keylane.messages.run_state import RunState
from keylane.messages.standing import Controls
from keylane.messages.verdicts import Verdict
from keylane.operations.queries import as_struct, from_text, now, rows_of
from keylane.operations.runs import find
from keylane.operations.standing.requests import controls_of, read_controls
from keylane.operations.waits import effects_by_run
from keylane.store.database import Database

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


class Filter(NamedTuple):
    verdicts: Collection[str] | None = None  # their names, `resolved` or `continued`
    acknowledged: bool | None = None
    run_id: str | None = None
    until: datetime | None = None

    def arguments(self) -> dict[str, object]:
        return {
            "verdicts": None if self.verdicts is None else list(self.verdicts),
            "acknowledged": self.acknowledged,
            "run": _indexable(self.run_id or ""),
            "until": from_datetime(self.until) if self.until else _END_OF_TIME,
        }


def row_id(workflow_id: str, run_id: str) -> str:
    """The run id comes first, so that new rows go to the end of the index."""
    return f"{_indexable(run_id)} {_indexable(workflow_id)}"


def _indexable(name: str) -> str:
    """Another system's id may hold a NUL, or be too long for an index."""
    if _is_plain(name):
        return name
    return "#" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()


def rank_of(verdict: Verdict) -> tuple[int, str]:
    return from_datetime(verdict.at), row_id(verdict.workflow_id, verdict.run_id)


def cursor_of(verdict: Verdict) -> str:
    return "{} {}".format(*rank_of(verdict))


def parse_cursor(cursor: str | None) -> tuple[int, str]:
    """Without one, a rank after every verdict's."""
    if cursor is None:
        return _END_OF_TIME, "~"
    if not (found := _CURSOR.fullmatch(cursor)):
        raise UsageError("The cursor is not one that this list gave.")
    return int(found[1]), found[2]


def list_verdicts(
    db: Database,
    *,
    verdicts: Collection[str] | None = None,
    acknowledged: bool | None = None,
    run_id: str | None = None,
    before: str | None = None,
    limit: int = 100,
) -> list[Verdict]:
    """Newest first. For the next page, give `cursor_of` the last one as `before`."""
    return listed_verdicts(db, Filter(verdicts, acknowledged, run_id), before, limit)


def listed_verdicts(db: Database, listed: Filter, before: str | None, limit: int) -> list[Verdict]:
    return [_decode(row.body) for row in list_rows(db, listed, before, limit)]


def list_rows(db: Database, listed: Filter, before: str | None, limit: int) -> list[Any]:
    at, id = parse_cursor(before)
    query = "list_verdicts" if listed.run_id is None else "list_verdicts_of_run"
    return rows_of(db, query, **listed.arguments(), at=at, id=id, limit=limit)


def total_of(db: Database, listed: Filter) -> int:
    if listed.run_id is not None:
        return len(list_rows(db, listed, None, MAX_TOTAL + 1))
    return sum(
        row.runs
        for row in rows_of(db, "count_verdicts")
        if listed.verdicts is None or row.verdict in listed.verdicts
        if listed.acknowledged in (None, row.acknowledged)
    )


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
    child = find(db, run_id)  # one that is not admitted yet, or has just been
    event, controls = child.record.event, controls_of(db, child)
    return RunState(
        run_id=run_id,
        agent_name=event.agent,
        status=child.row.status,
        key=event.key,
        controls=controls,
        quarantine=None,
        retried_as=None,
        resolved_by=None,
        recovered=False,
        unknown_effects=[],
        retry_is_safe=False,
    )


def _states(db: Database, ids: list[str]) -> Iterator[RunState]:
    unknown, controls = effects_by_run(db, ids), read_controls(db, ids)
    for row in rows_of(db, "read_run_states", ids=ids):
        effects = unknown.get(row.run_id, [])
        doubts = [*effects, *map(from_text, row.inherited_effects)]
        safe = row.status == "failed" and all(doubt.get("remedy") for doubt in doubts)
        own = controls.get(row.run_id, Controls())
        yield as_struct(RunState, row, unknown_effects=effects, retry_is_safe=safe, controls=own)
