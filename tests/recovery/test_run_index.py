"""Whatever part of a partition's runs survives, each record ends up with one run."""

from hypothesis import given
from hypothesis import strategies as st

from keylane.messages.results import Source
from keylane.recovery.run_index import ReadProgress, RunIndex

BORN = 1_000_000  # the timestamp of offset 0; each record is a millisecond after the last


def at(offset):
    return Source("orders", 0, offset), BORN + offset


def knowing(offsets, agent="a", **options):
    index = RunIndex(**{"lost_in_transit": False, "kept_since": 0} | options)
    for offset in offsets:
        index.add(f"run-{offset}", agent, *at(offset))
    return index


def wanted(index, progress, end):
    return {offset for offset in range(end) if index.needs_run(*at(offset), progress)}


marks = st.lists(st.integers(0, 40), min_size=4, max_size=4).map(sorted)


@given(marks, st.booleans())
def test_lost_positions_skip_history_and_expired_runs_but_nothing_unread(marks, has_group):
    start, kept, read, end = marks
    has_group |= kept == read  # with neither a run nor an offset, nothing tells
    progress = ReadProgress(read if has_group and read > start else 0, False, BORN + start, ())
    index = knowing(range(kept, read))
    assert wanted(index, progress, end) == set(range(read, end))


@given(marks, st.sets(st.integers(0, 40)), st.booleans())
def test_events_lost_in_transit_get_a_run_and_no_others_do(marks, lost, certain):
    start, kept, read, end = marks
    lost &= set(range(kept, read))
    remaining = set(range(kept, read)) - lost
    index = knowing(remaining, lost_in_transit=True, kept_since=BORN + kept)
    progress = ReadProgress(read if certain or not remaining else 0, certain, BORN + start, ())
    assert wanted(index, progress, end) == lost | set(range(read, end))


@given(st.integers(0, 40), st.integers(0, 40))
def test_new_records_at_old_offsets_are_not_mistaken_for_the_old_ones(known, offset):
    index = knowing(range(known))
    assert index.needs_run(at(offset)[0], BORN + 100, ReadProgress(0, True, 0, ()))


def test_a_run_counts_for_the_agent_that_took_its_place_and_not_for_one_beside_it():
    index = knowing([0], agent="old")
    assert wanted(index, ReadProgress(0, True, 0, ()), 2) == {1}
    assert wanted(index, ReadProgress(0, True, 0, ("old",)), 2) == {0, 1}
