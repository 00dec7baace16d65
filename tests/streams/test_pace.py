"""How long a loop lets its input gather."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.streams.pace import Pace


@given(st.lists(st.floats(0, 0.2), min_size=1, max_size=200))
def test_small_transactions_average_forty_a_second_and_a_rested_loop_does_not_wait(gaps):
    pace, now, began = Pace(), 1000.0, []
    for gap in gaps:
        now += gap
        pause = pace.pause(now)
        assert pause == 0 if gap > 0.025 else pause <= 0.0251
        now += pause
        pace.note(1, now)
        began.append(now)
    assert len(began) <= (began[-1] - began[0]) * 40 + 5


def test_input_gathers_longer_when_there_is_much_and_not_at_all_in_a_backlog():
    pace, pauses = Pace(linger=0.25, busy_linger=1, batch=20_000), []
    for second, records in enumerate([3, 600, 20_000, 600, 0], 1000):
        pace.note(records, second)
        pauses.append(pace.pause(second))
    assert pauses == [0.25, 1, 0, 1, 0.25]


@pytest.mark.parametrize(("took", "pause"), [(0.008, 0.004), (3, 0.02)])
def test_the_next_transaction_leaves_time_for_the_last_ones_markers(took, pause):
    pace = Pace()
    pace.committed(1000, 1000 + took)
    assert pace.pause(1000 + took) == pytest.approx(pause)
