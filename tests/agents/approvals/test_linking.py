"""What a linked run takes from the run that asked."""

import pytest
from msgspec import Raw

from keylane.journal import entries as e
from keylane.journal.record import Record
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.operations.approvals.linking import linked_submit


@pytest.mark.parametrize("restored_at", [None, 7])
def test_the_approved_call_of_a_run_in_doubt_is_in_doubt(restored_at):
    """As in the retry of a run whose approval, and the call that followed, a restore forgot."""
    event = Event(run_id="r", agent="a", lane="a", at=9, restored_at=restored_at)
    first = Record([Admit(event=event, payload=Raw(b"{}"), seq=0, state="ready", at=9)])
    submit = linked_submit(first, "token", e.Decision(v=1, outcome="approved"), "linked", 10)
    assert submit.event.restored_at == restored_at
