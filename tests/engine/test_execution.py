"""An execution's table of transitions, against the facts that its states stand for."""

from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from keylane.engine.execution import TRANSITIONS, Event, Execution, State


@given(st.lists(st.sampled_from(get_args(Event)), max_size=6))
def test_no_event_is_forgotten_until_it_settles_and_none_counts_after(events):
    execution, seen = Execution.__new__(Execution), set()
    for event in events:
        if "settle" not in seen:
            seen.add(event)
        execution._on(event)
        assert execution.cancelled == ("cancel" in seen)
        assert execution.settled == ("settle" in seen)
        assert execution.lingering == ("linger" in seen and "settle" not in seen)
        assert execution.may_start == (seen <= {"cancel"})


def test_every_state_has_a_row_and_can_be_reached():
    reached = {state for row in TRANSITIONS.values() for state in row.values()}
    assert set(TRANSITIONS) == set(get_args(State)) == reached | {"running"}
