from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.clock import SECOND, from_datetime, to_datetime
from keylane.project.schedules.cron import Cron

MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86400 * SECOND
# They change at night, at midnight, by half an hour, by two hours, and backwards in winter.
ZONES = [
    "Europe/Berlin",
    "America/New_York",
    "America/Santiago",
    "America/Havana",
    "Australia/Lord_Howe",
    "Antarctica/Troll",
    "Europe/Dublin",
    "Pacific/Chatham",
]


def at(text):
    return from_datetime(datetime.fromisoformat(text))


def ticks(cron, after, until):
    return list(takewhile(lambda tick: tick <= until, cron.after(after)))


@cache
def changes(zone):
    hours = range(at("2025-01-01T00:00Z"), at("2026-01-01T00:00Z"), 6 * HOUR)
    offsets = [to_datetime(hour).astimezone(ZoneInfo(zone)).utcoffset() for hour in hours]
    found = [hour for hour, a, b in zip(hours, offsets, offsets[1:], strict=False) if a != b]
    assert len(found) == 2
    return found


around_a_change = st.sampled_from(ZONES).flatmap(
    lambda zone: st.tuples(st.just(zone), st.sampled_from(changes(zone)))
)
night_hours = st.sampled_from([23, 0, 1, 2, 3])


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *"])
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2027-03-27T12:00Z", ["2027-03-28T03:00:00+02:00", "2027-03-29T02:30:00+02:00"]),
        ("2027-10-30T12:00Z", ["2027-10-31T02:30:00+02:00", "2027-11-01T02:30:00+01:00"]),
        ("2027-10-31T02:10+01:00", ["2027-11-01T02:30:00+01:00", "2027-11-02T02:30:00+01:00"]),
    ],
)
def test_a_nightly_job_in_berlin(expression, start, expected):
    cron = Cron(expression, "Europe/Berlin")
    assert [cron.local(t).isoformat() for t in islice(cron.after(at(start)), 2)] == expected


@given(around_a_change, night_hours, st.integers(0, 59), st.sampled_from(["", "0 ", "17 "]))
def test_a_daily_job_ticks_once_a_day_and_as_soon_as_its_time_has_come(where, hour, minute, second):
    zone, change = where
    cron = Cron(f"{second}{minute} {hour} * * *", zone)
    found = list(islice(cron.after(change - 3 * DAY), 6))
    first = cron.local(found[0]).replace(tzinfo=None)
    assert (first.hour, first.minute) == (hour, minute)
    for days, tick in enumerate(found):
        wanted = first + timedelta(days)
        before = [tick - SECOND, *range(tick - MINUTE, tick - 3 * HOUR, -10 * MINUTE)]
        assert cron.local(tick).replace(tzinfo=None) >= wanted
        assert all(cron.local(each).replace(tzinfo=None) < wanted for each in before)


@given(around_a_change, st.sampled_from([5, 15, 30, 60]), st.integers(-2 * HOUR, 7 * HOUR))
def test_an_interval_ticks_whenever_the_clock_shows_it(where, step, offset):
    zone, change = where
    cron, start, end = Cron(f"*/{step} * * * *", zone), change + offset, change + 9 * HOUR
    readings = range(change - 2 * HOUR, end + 1, 5 * MINUTE)
    shown = [each for each in readings if each > start and cron.local(each).minute % step == 0]
    assert ticks(cron, start, end) == shown


@given(
    around_a_change,
    st.sampled_from(["0", "0,30", "*/20", "15-45/15"]),
    st.sampled_from(["*", "*/2", "0-3", "2", "23,0"]),
    st.integers(0, 6 * HOUR),
)
def test_the_ticks_do_not_depend_on_where_one_starts(where, minutes, hours, offset):
    zone, change = where
    cron, start, end = Cron(f"{minutes} {hours} * * *", zone), change - 3 * HOUR, change + 9 * HOUR
    whole, cut = ticks(cron, start, end), change + offset
    assert whole == sorted(set(whole))
    assert ticks(cron, cut, end) == [tick for tick in whole if tick > cut]
    assert [cron.next_after(tick) for tick in whole[:-1]] == whole[1:]
    assert cron.last_in(start, cut) == max((t for t in whole if t <= cut), default=None)


@pytest.mark.parametrize(
    ("expression", "first"),
    [
        ("@hourly", (1, 6, 13, 0, 0)),
        ("@Daily", (1, 7, 0, 0, 0)),
        ("@weekly", (1, 10, 0, 0, 0)),
        ("@monthly", (2, 1, 0, 0, 0)),
        ("*/2 * * * * *", (1, 6, 12, 0, 2)),
        ("0 9 * * mon-tue", (1, 11, 9, 0, 0)),
        ("0 0 L * *", (1, 31, 0, 0, 0)),
    ],
)
def test_forms(expression, first):
    tick = Cron(expression, "UTC").next_after(at("2027-01-06T12:00Z"))
    assert to_datetime(tick) == datetime(2027, *first, tzinfo=UTC)
