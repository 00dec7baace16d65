import pytest

from keylane.errors import NotFound, UsageError
from keylane.testing import Sandbox

CODE = """
def reconcile(day: str, days: int):
    seen.append(day)
    return days

async def flow(run, payload):
    return await run.call(reconcile, day=payload["triggered_at"], days=payload["days"])
"""
NIGHTLY = """
type: cron
config: {schedule: 30 2 * * *, timezone: Europe/Berlin, payload: {days: 7}}
agents: [flow]
"""


@pytest.fixture
def sandbox(project):
    with Sandbox(project(CODE, files={"connectors/nightly.yaml": NIGHTLY})) as sandbox:
        yield sandbox


def test_a_tick_runs_its_agents(sandbox):
    [run] = sandbox.tick("nightly")
    assert (run.status, run.output) == ("completed", 7)
    for start in ("2027-03-28", "2027-03-28T03:00", "2027-03-27T01:31Z"):
        assert sandbox.tick_payload("nightly", start)["triggered_at"] == "2027-03-28T03:00:00+02:00"


def test_a_tick_under_the_crash_test(sandbox):
    assert sandbox.crash_test("flow", sandbox.tick_payload("nightly")).passed


def test_refusals(sandbox):
    with pytest.raises(NotFound, match="did you mean 'nightly'"):
        sandbox.tick("nigthly")
    with pytest.raises(UsageError, match="not a time"):
        sandbox.tick("nightly", "tomorrow")
    with pytest.raises(UsageError, match="is a schedule"):
        sandbox.decode("nightly", b"{}")
