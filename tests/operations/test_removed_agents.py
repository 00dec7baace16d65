"""An event for an agent that is not there is refused, or its id says what became of it."""

import pytest
from support.delivery import call, project
from support.system import LONG_LEASE, System
from support.waiting import wait_until


@pytest.fixture
def system(services, tmp_path):
    with System(services, tmp_path, LONG_LEASE) as system:
        system.write(project("queue", "drop"))
        system.without_drop = tmp_path / "without-drop"
        system.write(project("queue"), system.without_drop)
        yield system


def submit(system, agent, query="", **headers):
    return call(system, "POST", f"/agents/{agent}/events{query}", {}, headers)


def test_a_removed_agent_is_refused_until_a_rollback(system):
    system.start("api", "router", "scheduler")
    system.start("worker").stop()
    newer = system.start("worker", directory=system.without_drop)

    status, answer = submit(system, "drop")
    assert (status, "was removed" in answer["error"]) == (404, True)
    refused = system.cli("send", "drop")  # in a folder that still has it
    assert (refused.returncode, "was removed" in refused.stderr) == (2, True)
    newer.stop()
    assert submit(system, "drop")[0] == 404
    assert system.cli("send", "drop", directory=system.without_drop).returncode == 2
    assert system.messages("events") == []

    older = system.start("worker")
    assert submit(system, "drop", "?wait=60")[1]["status"] == "completed"
    older.stop()  # the deployment that ran last counts, not the newest
    assert submit(system, "drop")[0] == 202


def test_an_id_whose_event_the_router_set_aside_says_so(system):
    system.start("api", "scheduler", "worker")
    system.start("router", directory=system.without_drop)
    cause = "no agent named 'drop'"

    for status, answer in (
        submit(system, "drop", "?wait=60"),
        submit(system, "drop", **{"Idempotency-Key": "a"}),
    ):
        assert (status, cause in answer["error"]) == (409, True)
    path = f"/runs/{submit(system, 'drop')[1]['run_id']}"
    wait_until(lambda: cause in call(system, "GET", path)[1]["error"])
    assert cause in system.cli("runs", "show", path.rpartition("/")[2]).stderr

    system.write(project("coalesce"))  # which no node has
    refused = system.cli("send", "coalesce")
    assert (refused.returncode, refused.stdout, "dead letter" in refused.stderr) == (1, "", True)
