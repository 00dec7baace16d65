"""Deliverable checks and unknown effects: what a run's own receipts make of its verdict."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from keylane.health.report import judge
from keylane.messages.reading import read_receipt
from keylane.operations.clearing.chains import resolver_of

CODE = """
    async def flow(run, payload):
        if seen[0] == "fail":
            raise ValueError(seen.pop(0))
"""
CHECK = """
    from keylane import Checked, TransientError
    from workflows.main import seen

    def there(output):
        match answer := seen.pop(0):
            case "busy":
                raise TransientError("the archive is busy")
            case "closed":
                raise TransientError("come back tomorrow", retry_after=86400)
            case "good" | "poor":
                return Checked(answer == "good", "reads well", 0.95)
        return answer
"""


@pytest.fixture
def checked(sandbox):
    return sandbox(CODE, "health: {deliverable: main.there}", {"checks/main.py": CHECK})


def verdict(run):
    """A year on, when whatever was awaited is overdue."""
    receipts = [read_receipt(json.dumps(each).encode()) for each in run.receipts]
    [found] = judge(receipts, datetime.now(UTC) + timedelta(days=365))
    return found


@pytest.mark.parametrize(
    ("answers", "expected", "waited"),
    [
        (["good"], "unverified", 0),
        (["poor"], "uncertain", 0),
        (["busy", "busy", True], "healthy_complete", 30),
        (["busy", False], "false_success", 10),
        (["busy", "busy", "busy"], "unverified", 30),
        (["closed"], "unverified", 0),
    ],
)
def test_only_a_deterministic_no_is_a_false_success(checked, seen, answers, expected, waited):
    seen().extend(answers)
    run = checked.run("flow")
    assert (run.status, verdict(run).verdict, seen()) == ("completed", expected, [])
    assert waited <= run.elapsed < waited + 10


def test_a_check_that_could_not_be_made_is_made_again(checked, seen):
    seen().extend(["busy"] * 3)
    run = checked.run("flow")
    assert (run.delivered, verdict(run).action) == (None, "check again")
    assert verdict(run).evidence.expects == ("main.there",)
    seen().extend(["busy", True])
    assert verdict(run.recheck()).verdict == "healthy_complete"
    seen().extend(["busy"] * 3)
    assert verdict(run.recheck()).verdict == "healthy_complete"


def test_a_check_that_cannot_be_made_clears_no_false_success(checked, seen):
    seen().extend([False, "busy", "busy", "busy"])
    run = checked.run("flow").recheck()
    assert (verdict(run).verdict, run.record.check_failed) == ("false_success", True)


@pytest.mark.parametrize(
    ("outcomes", "resolvers"),
    [
        (["fail", "fail", "good"], [2, 2]),
        (["fail", "closed"], [1]),
        (["fail", False], [None]),
        (["fail", "poor"], [None]),
        (["fail", False, True], [2, 2]),
        ([False, "good"], [None]),
        ([False, "closed"], [None]),
        ([False, "fail", "good"], [None, 2]),
        (["fail", "good", "fail"], [1, None]),
        ([True, True], [None]),
    ],
)
def test_which_linked_run_resolves_each_run_of_a_chain(checked, seen, outcomes, resolvers):
    seen().extend(outcomes)
    runs = [checked.run("flow")]
    while seen():
        runs.append(runs[-1].retry())
    records = [run.record for run in runs]
    found = [resolver_of(records[n], records[n + 1 :]) for n in range(len(runs) - 1)]
    assert found == [place and runs[place].id for place in resolvers]


@pytest.mark.parametrize(
    ("declaration", "action"),
    [
        ("idempotent=True", "retry, which is safe: the call keeps its idempotency key"),
        ("reconcile=look", "retry, which is safe: it reconciles first"),
        ("", "reconcile; do not retry"),
    ],
)
def test_the_advice_on_an_unknown_effect_fits_its_tool(sandbox, declaration, action):
    code = f"""
        def look():
            raise OSError

        @tool({declaration})
        def book():
            return {{}}["carrier"]

        async def flow(run, payload):
            await run.call(book)
    """
    found = verdict(sandbox(code).run("flow"))
    assert (found.verdict, found.evidence.status) == ("uncertain_effect", "failed")
    assert found.action == action
