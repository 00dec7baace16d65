"""When a run is a suspect, and when it is convicted, by its journal alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from keylane.journal import entries as e
from keylane.journal.record import STEPS_TO_CLEAR, Record
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit

MOVES = st.sampled_from(["ask", "finish", "suspend", "lose node", "crash", "tried_alone"])


@given(st.lists(MOVES, max_size=30))
def test_suspicion_outlasts_the_steps_of_a_loss_and_only_a_crash_alone_convicts(moves):
    event = Event(run_id="r", agent="a", lane="a", at=0)
    rows = [Admit(event=event, payload=Raw(b"{}"), seq=0, state="ready", at=0)]
    asked = finished = 0
    owed, alone, convicted = None, False, False  # steps that must finish before it is cleared
    for move in moves:
        entries = []
        if move == "ask":
            entries, asked = [e.Asked(1, asked, "tool", "t")], asked + 1
        elif move == "finish" and finished < asked:
            entries, finished = [e.Finished(1, finished)], finished + 1
            owed = owed and owed - 1
        elif move == "suspend":
            entries, owed, alone = [e.Suspended(1, None)], owed or None, False
        elif move == "tried_alone":
            rows, alone = [*rows, e.Note(1, 1, move, {})], True
        elif move != "finish":
            cause = {"cause": "was ended by SIGSEGV"} if move == "crash" else {}
            rows.append(e.Note(1, 1, "lease_lost", {"last_seen": 1, **cause}))
            owed, convicted, alone = asked - finished + 1, convicted or (alone and cause), False
        rows.append(e.Checkpoint(1, 1, 1, 0, True, entries))
        record = Record(rows)
        assert (record.suspect_until is None) == (owed is None)
        assert record.cleared == (not owed)
        assert bool(record.conviction) == bool(convicted)


@pytest.mark.parametrize(("kind", "cleared"), [("agent", True), ("signal", True), ("tool", False)])
def test_a_large_run_is_cleared_with_waits_still_open(kind, cleared):
    event = Event(run_id="r", agent="a", lane="a", at=0)
    asked = e.Checkpoint(1, 1, 1, 0, True, [e.Asked(1, step, kind, "x") for step in range(100)])
    lost = e.Note(1, 1, "lease_lost", {"last_seen": 1})
    record = Record(
        [Admit(event=event, payload=Raw(b"{}"), seq=0, state="ready", at=0), asked, lost]
    )
    for step in range(STEPS_TO_CLEAR):
        assert not record.cleared
        record.apply(e.Finished(1, step))
    assert record.cleared == cleared
