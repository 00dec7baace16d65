"""The benchmarks' checker accepts a correct log, and rejects each kind of wrong one."""

import pytest

from benchmarks.workload import WORKLOADS, Run, encode, event, result

EXPECTED = [("a", 0), ("a", 1), ("b", 0)]
FIRST, SECOND = Run("a", 0, 0, 10, 20), Run("a", 1, 0, 30, 40)
OTHER = Run("b", 0, 0, 15, 1_000_000_000)


def outcome(*runs):
    return result(WORKLOADS["spread"], [], EXPECTED, runs)


def test_a_correct_log_gives_its_rate():
    assert outcome(SECOND, OTHER, FIRST) == {"ok": True, "events": 3, "seconds": 1, "runs_per_s": 3}


@pytest.mark.parametrize(
    ("kind", "runs"),
    [
        ("duplicate", [FIRST, SECOND, OTHER, SECOND._replace(start_ns=50, end_ns=60)]),
        ("reorder", [FIRST._replace(start_ns=50, end_ns=60), SECOND, OTHER]),
        ("overlap", [FIRST._replace(end_ns=31), SECOND, OTHER]),
        ("missing", [FIRST, OTHER]),
        ("unexpected", [FIRST, SECOND, OTHER, OTHER._replace(key="c")]),
    ],
)
def test_a_wrong_log_gives_its_violation_and_no_figure(kind, runs):
    found = outcome(*runs)
    assert list(found.pop("violations")) == [kind]
    assert found == {"ok": False}


def test_an_event_has_200_bytes():
    assert len(encode(event("k0001", 12))) == 200
