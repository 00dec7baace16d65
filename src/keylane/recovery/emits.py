"""Keeps the records that Kafka already has from being written again."""

from collections.abc import Mapping

from keylane.journal import emits
from keylane.journal.changes import Change, Emit
from keylane.operations.queries import rows_of
from keylane.recovery.runs import Runs
from keylane.recovery.topic_reader import RunReceipts
from keylane.router.tallies import read_tallies
from keylane.settings import Settings
from keylane.store.database import Database


def waiting_emits(db: Database) -> list[Emit]:
    return [Emit(*row) for row in rows_of(db, "name_emits", ids=None)]


def remember_emits(
    db: Database,
    receipts: Mapping[str, RunReceipts],
    settings: Settings,
    waiting: list[Emit],
) -> None:
    """A restored database may list them still, and a run that it has set back emits them anew."""
    known: dict[str, tuple[str | None, bool]] = {}
    for tally in read_tallies(settings).values():  # a topic's last batch may have no receipts yet
        known |= dict.fromkeys(tally.written, (None, False))
        known |= dict.fromkeys(tally.rejected, (None, True))
    known |= {
        id: (run_id, effect.delivery == "rejected")
        for run_id, reported in receipts.items()
        for id, effect in reported.effects.items()
        if effect.delivery not in (None, "waiting")
    }
    if known:
        run_ids, rejected = map(list, zip(*known.values(), strict=True))
        rows_of(db, "remember_emits", ids=list(known), run_ids=run_ids, rejected=rejected)
    Runs(db).apply(Change("", outgoing=[emits.receipt(each, "waiting")]) for each in waiting)
