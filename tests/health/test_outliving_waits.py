"""A wait that stays open after its run has ended."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from keylane.health.report import judge
from keylane.messages.receipts import Deliverable, Status, Wait

START = datetime(2030, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def receipt(kind, seconds, **fields):
    return kind(v=1, workflow_id="chat", run_id="r", at=at(seconds), **fields)


def opened(name="w", outlives=True):
    terms = {"owner": "finance", "deadline": at(3600), "resume_token": name}
    return receipt(Wait, 1, wait_id=name, state="open", outlives=outlives, **terms)


def closed(name="w"):
    return receipt(Wait, 9, wait_id=name, state="closed", outlives=True)


def ended(status="completed", passed=True):
    check = receipt(Deliverable, 2, check="c", passed=passed, method="deterministic")
    return [check, receipt(Status, 3, status=status)]


@pytest.mark.parametrize(
    ("receipts", "now", "verdict"),
    [
        ([opened(), *ended()], 10, "waiting"),
        ([opened(), *ended()], 3700, "waiting"),
        ([opened(), *ended()], 4000, "uncertain"),
        ([opened(), *ended(), closed()], 4000, "healthy_complete"),
        ([opened(), *ended(passed=False)], 10, "false_success"),
        ([opened(), *ended("failed", passed=False)], 10, "failed"),
        ([opened(outlives=False), *ended()], 10, "healthy_complete"),
        ([receipt(Status, 0, status="running"), opened()], 1000, "stuck"),
    ],
)
def test_the_verdict(receipts, now, verdict):
    assert [each.verdict for each in judge(receipts, at(now))] == [verdict]


@pytest.mark.parametrize("seed", range(10))
def test_any_one_of_many_keeps_the_run_waiting_in_any_order(seed):
    names = [f"w{number}" for number in range(20)]
    receipts = [*ended(), *map(opened, names), *map(closed, names[:seed] + names[seed + 1 :])]
    random.Random(seed).shuffle(receipts)
    assert judge(receipts, at(10))[0].verdict == "waiting"
    assert judge([*receipts, closed(names[seed])], at(10))[0].verdict == "healthy_complete"
