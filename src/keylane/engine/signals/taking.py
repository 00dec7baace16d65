"""What a run tells the store of its key's signals. `store/functions/signals.sql` acts on it."""

from typing import Any

from keylane.journal.changes import Write, as_text
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder

TAKEN, INHERITED = "signals_taken", "signals_inherited"


def note_taken(recorder: Recorder, signal_id: str) -> None:
    """Its code is handed the value, so this is stored no later than whatever it does with it.

    Each replay says so again, since an earlier one may have been lost before it could.
    """
    recorder.writes.append(Write(TAKEN, recorder.record.event.run_id, as_text({"id": signal_id})))


def inherit(recorder: Recorder, earlier: Record) -> None:
    """The earlier run may hold some that it had only inherited, or taken in another plan."""
    has_waited = any(wait.opened.kind == "signal" for wait in earlier.waits.values())
    if has_waited or earlier.event.retry_of:
        terms = as_text({"from": earlier.event.run_id})
        recorder.writes.append(Write(INHERITED, recorder.record.event.run_id, terms))


def terms_of(record: Record) -> dict[str, Any]:
    """For a wait's row: which of the run's earlier waits no longer count.

    A new plan is given again all that the old one was. After a migration, that goes for what was
    given to the waits that it left out, unless the code had had it.
    """
    terms: dict[str, Any] = {}
    if record.started_at and record.plan_started_at > record.started_at:
        terms["plan_started_at"] = record.plan_started_at
    if record.migrated_at:
        kept = {step.wait for step in record.steps}
        signals = (token for token, wait in record.waits.items() if wait.opened.kind == "signal")
        if left_out := [token for token in signals if token not in kept]:
            terms["left_out"] = left_out
    return terms
