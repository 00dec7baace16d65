"""Finding runs, sessions and dead letters by a key, a run's id or an event's id."""

from contextlib import suppress
from operator import attrgetter

from keylane.errors import Conflict, NotFound
from keylane.journal.changes import as_text
from keylane.lanes import keys
from keylane.messages.agents import SessionSummary
from keylane.messages.api import MAX_TOTAL
from keylane.messages.commands import shown_key
from keylane.messages.runs import RunSummary
from keylane.messages.verdicts import Verdict
from keylane.operations import sessions, verdicts
from keylane.operations.finding.filters import RunFilter
from keylane.operations.finding.matching import Matching
from keylane.operations.queries import as_struct, rows_of
from keylane.operations.runs import find, resolve_ids
from keylane.operations.search.text import id_end, trimmed
from keylane.store.database import Database
from keylane.store.renames import read_names

FEW_RUNS = 3  # of those that an id finds, for their sessions


class Search:
    def __init__(self, db: Database, typed: str) -> None:
        self._db, self._text = db, trimmed(typed)
        self._keys = list(dict.fromkeys([typed, self._text]))  # a key may have spaces of its own
        end, digest = id_end(self._text), keys.event_id_digest(self._text.encode())
        rows = rows_of(db, "runs_with_id", end=end, digest=digest, limit=MAX_TOTAL + 1)
        # A sender may have been given an id that stands for the first run of its event.
        self._ids = sorted({row.run_id for row in rows} | {*resolve_ids(db, [end or ""]).values()})
        self.text = end if end and not self._text[0].isalnum() else self._text
        self._key = typed if typed.strip() == self._text else self._text  # the filter trims it

    def runs(self, limit: int, before: str | None = None) -> list[RunSummary]:
        """Newest first."""
        filters = [RunFilter(key=self._key), *([RunFilter(ids=self._ids)] if self._ids else [])]
        found = {
            run.run_id: run
            for each in filters
            for run in Matching(self._db, each).newest(limit, before)
        }
        return sorted(found.values(), key=attrgetter("run_id"), reverse=True)[:limit]

    def count_runs(self) -> int:
        by_key = Matching(self._db, RunFilter(key=self._key)).count()
        both = by_key and self._ids and Matching(self._db, RunFilter(key=self._key, ids=self._ids))
        return by_key + len(self._ids) - (both.count() if both else 0)

    def sessions(self) -> list[SessionSummary]:
        """Those of the key, that of the id, and those that a run of the id has opened."""
        db, names = self._db, read_names(self._db)
        stored = [as_text(shown_key(key)) for key in self._keys]
        own_id = id_end(self._text)
        ids = [
            row.session_id
            for row in rows_of(db, "sessions_with_key", keys=stored, id=own_id)
            # Only the start of a long key is stored.
            for owner in [f"/{row.scope}" if row.scope else names.original(row.agent)]
            if row.session_id in (own_id, *(keys.session_id(owner, key) for key in self._keys))
        ]
        for run_id in self._ids[-FEW_RUNS:]:
            with suppress(NotFound, Conflict):
                ids += sessions.sessions_of(db, find(db, run_id).record)
        found = (row for each in sorted(set(ids)) for row in sessions.find_session(db, each))
        return [as_struct(SessionSummary, row) for row in found]

    def other_systems(self) -> list[Verdict]:
        found = verdicts.list_verdicts(self._db, run_id=self._text)
        return [verdict for verdict in found if verdict.run_id not in self._ids]
