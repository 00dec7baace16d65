from msgspec import Raw

from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit, Interrupt, Release
from keylane.operations.restarts import stretches


def admit(run_id):
    event = Event(run_id=run_id, agent="a", lane="l", at=1)
    return Admit(event=event, payload=Raw(b"{}"), seq=0, state="held", at=1)


def test_a_batch_is_cut_only_where_a_restart_needs_what_it_has_yet_to_store():
    parts = [
        [Interrupt(run_id="stored", by="a", at=1), admit("a"), admit("b"), Release(run_id="b")],
        [Release(run_id="a", restarts="stored"), admit("c")],
        [Interrupt(run_id="a", by="c", at=2), Interrupt(run_id="a", by="c", at=3)],
    ]
    batch = [decision for part in parts for decision in part]
    assert [batch[each] for each in stretches(batch)] == parts
