"""A sender that has been told of a run's end finds its key free."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from support.delivery import call, project, refusing
from support.system import LONG_LEASE, System
from support.waiting import wait_until

from keylane.artifacts.store import Artifacts
from keylane.operations import runs
from keylane.store.database import connect, scalar


@pytest.fixture(scope="module")
def system(services, tmp_path_factory):
    with System(services, tmp_path_factory.mktemp("told"), LONG_LEASE) as system:
        system.source, system.outbound = system.topic("source"), system.topic("outbound")
        system.write(project("drop", "coalesce", "queue"))
        for mode, topic in (("inbound", system.source), ("outbound", system.outbound)):
            spec = {"type": "kafka", "mode": mode, "config": {"topic": topic}, "agents": ["drop"]}
            system.write({f"connectors/{mode}.yaml": json.dumps(spec)})
        system.start()
        yield system


def send(system, agent, key, **fields):
    return call(system, "POST", f"/agents/{agent}/events", {"k": key} | fields)[1]["run_id"]


def show(system, run_id):
    return call(system, "GET", f"/runs/{run_id}")[1]


def listed(system, key, status=""):
    return call(system, "GET", f"/runs?key={key}{status and '&status='}{status}")[1]["items"]


def test_events_each_sent_after_the_last_ones_result_all_run(system):
    answers = [call(system, "POST", "/agents/drop/events?wait=60", {"k": "a"}) for _ in range(40)]
    assert [result["status"] for _, result in answers] == ["completed"] * 40


@contextmanager
def slow_outbox(system):
    """The outbox stands still, as it does for a moment after every run."""
    with connect(system.settings) as db:
        db.execute("select pg_advisory_lock(hashtext(current_schema()), 2)")
        yield db


def await_end(db, run_id):
    wait_until(lambda: scalar(db, "select count(*) from ended where run_id = %s", [run_id]))


def test_send_and_the_api_wait_until_the_finish_is_sent(system):
    with ThreadPoolExecutor() as pool:
        with slow_outbox(system) as db:
            command = pool.submit(system.cli, "send", "drop", '{"k": "f"}', "--wait")
            request = pool.submit(call, system, "POST", "/agents/drop/events?wait=60", {"k": "g"})
            for key in "fg":
                await_end(db, wait_until(partial(listed, system, key))[0]["run_id"])
            assert call(system, "POST", "/agents/drop/events?wait=1", {"k": "h"})[0] == 202
            assert not (command.done() or request.done())
        assert command.result().returncode == 0
        assert request.result()[1]["status"] == "completed"


def test_a_sender_is_not_dropped_however_it_learns_of_the_end(system):
    def on(topic):
        return lambda run_id: any(result["run_id"] == run_id for result in system.read(topic))

    def waiting_for(run_id):
        with connect(system.settings) as db:
            return runs.read_results(db, [run_id], Artifacts(system.settings)).get(run_id)

    ways = {
        "wait": waiting_for,
        "show": lambda run_id: show(system, run_id)["ended_at"],
        "list": lambda _: listed(system, "list", "completed"),
        "results": on("results"),
        "outbound": on(system.outbound),
        "verdict": lambda run_id: system.verdicts()[run_id]["verdict"] == "unverified",
    }

    def send_next(way):
        system.produce(system.source, [{"k": way}])

    def admitted(way, count):
        return wait_until(lambda: len(found := listed(system, way)) == count and found)

    with slow_outbox(system) as db:
        system.produce(system.source, [{"k": way} for way in ways])
        first = {way: admitted(way, 1)[0]["run_id"] for way in ways}
        wait_until(lambda: system.verdicts().keys() >= {*first.values()})
        for way, run_id in first.items():
            await_end(db, run_id)
            if ways[way](run_id):
                send_next(way)
                admitted(way, 2)
                del ways[way]
    for way, told in ways.items():
        wait_until(partial(told, first[way]))
        send_next(way)
    for way in first:
        wait_until(lambda way=way: admitted(way, 2)[0]["ended_at"])
    statuses = {way: [run["status"] for run in listed(system, way)] for way in first}
    assert statuses == {way: ["completed"] * 2 for way in first}


def test_the_first_of_two_events_after_a_result_is_not_replaced(system):
    def send_two():
        sent = send(system, "coalesce", "b"), send(system, "coalesce", "b")
        wait_until(lambda: show(system, sent[1]).get("status"))
        return sent[0]

    with slow_outbox(system) as db:
        await_end(db, earlier := send(system, "coalesce", "b"))
        first = show(system, earlier)["ended_at"] and send_two()
    if not first:
        wait_until(lambda: show(system, earlier)["ended_at"])
        first = send_two()
    wait_until(lambda: show(system, first)["ended_at"])
    assert show(system, first)["status"] == "completed"


def test_an_event_after_a_cancel_runs(system):
    run_id = send(system, "drop", "c", sleep=True)
    wait_until(lambda: show(system, run_id).get("status") == "waiting")
    with ThreadPoolExecutor() as pool:
        with slow_outbox(system) as db:
            cancelling = pool.submit(call, system, "POST", f"/runs/{run_id}/cancel")
            await_end(db, run_id)
            assert show(system, run_id)["status"] == "running"
        answer = cancelling.result()[1]
    if answer["status"] != "cancelled":  # this machine was too busy for its patience
        wait_until(lambda: show(system, run_id)["status"] == "cancelled")
    _, result = call(system, "POST", "/agents/drop/events?wait=60", {"k": "c"})
    assert result["status"] == "completed"


def test_no_ending_is_told_while_commands_refuses_its_finish(system):
    dropping, cancelled = (send(system, "drop", key, sleep=True) for key in "de")
    queueing = send(system, "queue", "d", sleep=True)
    for run_id in (dropping, cancelled, queueing):
        wait_until(lambda run_id=run_id: show(system, run_id).get("status") == "waiting")

    with refusing(system, "commands"), connect(system.settings) as db:
        for run_id in (dropping, queueing):
            assert system.cli("signal", run_id, "go").returncode == 0
            await_end(db, run_id)
        # Under `queue` it cannot matter, and `commands` holds back no receipt.
        assert show(system, queueing)["status"] == "completed"
        wait_until(lambda: system.verdicts().get(queueing, {}).get("verdict") == "unverified")
        wait_until(lambda: {dropping, cancelled} <= system.verdicts().keys())

        shown = show(system, dropping)
        assert (shown["status"], shown["output"], shown["ended_at"]) == ("running", None, None)
        assert [run["run_id"] for run in listed(system, "d", "running")] == [dropping]
        assert [run["run_id"] for run in listed(system, "d", "completed")] == [queueing]
        [report] = system.json("runs", "cancel", cancelled)
        assert (report["status"], report["cancel_requested"]) == ("running", True)
        [report] = system.json("runs", "recheck", dropping)
        assert report["status"] == "running" and "cancel_requested" not in report
        lanes = call(system, "GET", "/lanes?agent=drop")[1]["items"]
        assert {lane["run_id"] for lane in lanes} == {dropping, cancelled}
        assert system.verdicts()[dropping]["verdict"] != "unverified"
        assert system.verdicts()[cancelled]["verdict"] != "cancelled"

    wait_until(lambda: show(system, dropping)["status"] == "completed")
    wait_until(lambda: system.verdicts()[dropping]["verdict"] == "unverified")
    wait_until(lambda: system.verdicts()[cancelled]["verdict"] == "cancelled")
