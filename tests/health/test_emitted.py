"""The verdict of a run whose emitted records are on their way, or were rejected."""

import random

import pytest
from health.test_rules import judged, jumbled
from support.receipts import after_noon, receipt

PASSED = receipt("deliverable", 8, check="c", passed=True, method="deterministic")


def record(at, delivery, topic="out"):
    later = {"waiting": 0, "replayed": 0.002}.get(delivery, 0.001)
    state = "none" if delivery in ("waiting", "rejected") else "verified"
    fields = {"operation_id": f"{topic}{at}", "target": topic, "state": state}
    return receipt("effect", at + later, delivery=delivery, **fields)


def story(status, *records):
    emitted = [record(at, "waiting", *topic) for at, _, *topic in records]
    return [*emitted, *(record(*each) for each in records), receipt("status", 9, status=status)]


@pytest.mark.parametrize(
    ("records", "soon", "late"),
    [
        ([(1, "written"), (2, "written")], "healthy_complete", "healthy_complete"),
        ([(1, "written"), (2, "waiting")], "unverified", "uncertain"),
        ([(1, "waiting", "other"), (2, "written")], "unverified", "uncertain"),
        ([(1, "rejected"), (2, "written")], "uncertain", "uncertain"),
        ([(1, "rejected"), (1, "replayed")], "healthy_complete", "healthy_complete"),
        ([(1, "rejected"), (1, "replayed"), (2, "waiting")], "unverified", "uncertain"),
        ([(n / 100, "written") for n in range(700)], "healthy_complete", "healthy_complete"),
    ],
)
def test_a_run_is_green_only_once_its_records_are_written(records, soon, late):
    receipts = jumbled([*story("completed", *records), PASSED], random.Random(1))
    found = [judged(receipts, now, batch=50).verdict for now in (10, 400)]
    assert found == [soon, late]


def test_a_waiting_record_is_looked_at_again_when_it_is_overdue():
    found = judged(story("cancelled", (1, "waiting")), 10)
    assert found.verdict == "cancelled"
    assert after_noon(301) < found.until < after_noon(302)
    assert "still waits for topic out" in judged(story("cancelled", (1, "waiting")), 302).reason


def test_a_worse_verdict_stands_and_none_is_an_unknown_effect():
    assert judged(story("failed", (1, "rejected"), (2, "waiting")), 400).verdict == "failed"
    assert judged(story("running", (1, "waiting")), 400).verdict == "stuck"
