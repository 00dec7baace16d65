"""What the replays of a person's dead letters have sent, which may come back as runs or letters."""

from keylane.clock import SECOND
from keylane.operations.erasure.finding import Found
from keylane.operations.letters import index
from keylane.operations.letters.indexing import marks_of
from keylane.operations.letters.settling import hide_letters
from keylane.operations.letters.terms import term
from keylane.operations.queries import now, rows_of
from keylane.settings import Settings
from keylane.store.database import Database


def replayed_events(settings: Settings, db: Database, found: Found) -> set[str]:
    """The run ids of those that are not known to have led to nothing. Hide the letters first."""
    since = now(db) - int(settings.retention_days * 86400 * SECOND)
    sent, set_aside = set[str](), set[str | None]()
    for letter, mark in zip(found.letters, marks_of(db, found.letters), strict=True):
        if not (mark and mark.events):
            set_aside.add(letter.run_id)
        elif mark.at > since:
            sent.update(id for id, agent in mark.events.items() if agent in found.naming.names)
    filtered = {id for (id,) in rows_of(db, "read_filtered_replays", ids=list(sent))}
    return sent - set_aside - filtered


def hide_returned(settings: Settings, db: Database, run_ids: list[str]) -> None:
    """The letters that these events became during the search. The index hides later ones itself."""
    hide_letters(settings, db, [])
    if letters := index.letters_with(db, [term("run", id) for id in run_ids]):
        hide_letters(settings, db, letters)
        marks = zip(letters, marks_of(db, letters), strict=True)
        ended = [letter.run_id for letter, mark in marks if not (mark and mark.events)]
        rows_of(db, "expect_no_runs", ids=ended)
