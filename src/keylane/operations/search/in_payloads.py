"""Finding a text in the events of a span of time. No index helps, so each event is read."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from msgspec import structs

from keylane.errors import Conflict, UsageError
from keylane.journal.record import SalvagedRecord
from keylane.messages.dead_letters import Letter
from keylane.messages.dispatch import Admit
from keylane.messages.runs import RunSummary
from keylane.messages.search import RunHit
from keylane.operations.finding.filters import RunFilter, typed_filter
from keylane.operations.finding.matching import Matching
from keylane.operations.letters.topic import stored_letters
from keylane.operations.queries import rows_of
from keylane.operations.runs import journal_rows
from keylane.operations.search.text import is_in_text, path_to, plain_part, trimmed
from keylane.project.annotations import EVENTS
from keylane.settings import Settings
from keylane.store.database import Database

BATCH = 2000


class PayloadSearch(NamedTuple):
    text: str
    since: datetime
    until: datetime | None

    @classmethod
    def typed(cls, text: str, since: str, until: str | None) -> "PayloadSearch":
        span = typed_filter({"since": since, "until": until})
        if not span.since:
            raise UsageError("A search of payloads needs since: a time, or an age such as 2h.")
        return cls(trimmed(text), span.since, span.until)

    def runs(self, db: Database, before: str | None) -> Iterator[tuple[RunSummary, RunHit | None]]:
        """Each run of the span, newest first, so that a caller can stop anywhere."""
        matching = Matching(db, RunFilter(since=self.since, until=self.until))
        while batch := matching.newest(BATCH, before):
            ids, before = [run.run_id for run in batch], batch[-1].run_id
            rows = rows_of(db, "admissions_with_text", ids=ids, plain=plain_part(self.text))
            likely = {row.run_id: row.collects for row in rows}
            for run in batch:
                yield run, self._hit(db, run, likely[run.run_id]) if run.run_id in likely else None

    def _hit(self, db: Database, run: RunSummary, collects: bool) -> RunHit | None:
        query = "read_journal" if collects else "read_admission"
        bodies = [row.body for row in rows_of(db, query, run_id=run.run_id)]
        with suppress(Conflict):
            rows = journal_rows(run.run_id, bodies)
            events = SalvagedRecord(rows).events if rows and isinstance(rows[0], Admit) else []
            for place, sent in reversed([*enumerate(events)]):
                if (path := path_to(self.text, sent.payload)) is not None:
                    within = "" if sent is events[-1] else f"{EVENTS}.{place}."
                    return RunHit(**structs.asdict(run), path=within + path)
        return None

    def letters(self, settings: Settings) -> Iterator[Letter]:
        for stored in stored_letters(settings, self.since, self.until):
            if payload := stored.payload():
                found = path_to(self.text, payload.text) is not None
            else:
                in_origin = path_to(self.text, stored.origin_only().text) is not None
                found = in_origin or is_in_text(self.text, stored.readable)
            if found:
                yield stored.letter
