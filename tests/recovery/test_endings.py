"""A run that ended after the backup, having made a call again that only its receipt remembers."""

import pytest
from msgspec import Raw

from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.journal.record import Record
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.messages.receipts import Effect
from keylane.recovery.endings import ending
from keylane.recovery.topic_reader import RunOutcome, RunReceipts

CUT_OFF = [
    e.Started(1, "d", "seed"),
    e.Asked(2, 0, "tool", "pay", "digest", "op"),
    e.Advanced(3, 0, "attempted", "attempted", "undeclared"),
    e.Advanced(4, 0, "cut_off", "unknown"),
    e.Opened(5, 0, "op.1", "effect", "operator", None),
]
CLEARED = [
    e.Closed(6, "op.1", e.Decision(v=1, outcome="not_happened")),
    e.Advanced(7, 0, "again", "none"),
]


@pytest.mark.parametrize("entries", [CUT_OFF, CUT_OFF + CLEARED])
def test_an_operator_is_asked_about_the_later_attempt(entries):
    event = Event(run_id="r", agent="a", lane="a", at=0)
    admission = Admit(event=event, payload=Raw(b"{}"), seq=0, state="ready", at=0)
    record, reported = Record([admission, e.Checkpoint(1, 1, 1, 0, True, entries)]), RunReceipts()
    fields = {"operation_id": "op", "target": "pay", "state": "attempted"}
    reported.add(Effect(v=1, workflow_id="a", run_id="r", at=to_datetime(20), **fields))

    change = ending(record, RunOutcome("r", "a", "completed", to_datetime(30)), reported)

    assert [(wait.token, wait.kind) for wait in change.opened] == [("op.2", "effect")]
    assert [wait.token for wait in record.open_waits()] == ["op.2"]
