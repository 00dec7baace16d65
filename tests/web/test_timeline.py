from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from keylane.journal import entries as e
from keylane.web.timeline import MAX_TICKS, timeline


class Steps:
    """As much of a record as a timeline reads."""

    ended, last_at = None, 0

    def __init__(self, *steps):
        self.steps = list(steps)


def journal(*entries):
    return [e.Checkpoint(1, 1, None, 0, False, list(entries))]


@given(st.lists(st.tuples(*[st.integers(0, 10**14)] * 3), min_size=1, unique_by=min))
def test_every_bar_and_tick_lies_on_the_axis_whatever_the_clocks_said(times):
    steps, entries = [], []
    for number, (asked, attempted, finished) in enumerate(times):
        steps.append(e.StepState(e.Asked(asked, number, "tool", "a"), e.Finished(finished, number)))
        entries += [steps[-1].asked, e.Advanced(attempted, number, "attempted")]

    drawn = timeline(Steps(*steps), journal(*entries), 0, 5)

    assert list(drawn.bars) == list(range(len(times)))[-5:]
    for bar in (bar for bars in drawn.bars.values() for bar in bars):
        assert 0 <= bar.left <= bar.left + bar.width <= 100.011
    assert 1 <= len({text for _, text in drawn.ticks}) == len(drawn.ticks) <= MAX_TICKS


def test_a_step_keeps_its_waits_when_a_migration_gives_it_another_number():
    dropped, asked = e.Asked(10, 0, "tool", "a"), e.Asked(20, 1, "signal", "go")
    moved = e.StepState(structs.replace(asked, step=0))
    rows = journal(
        dropped,
        e.Advanced(11, 0, "attempted"),
        asked,
        e.Opened(30, 1, "token", "signal", None, None),
        e.Rewritten(50, [moved], []),
    )

    [bars] = timeline(Steps(moved), rows, 120, 200).bars.values()

    assert [(bar.kind, bar.left, bar.width) for bar in bars] == [
        ("whole", 0, 100),
        ("wait", 10, 90),
    ]
