"""The health role as a real process on real Kafka, with no database and no project."""

import gc
import json
import random
import subprocess
import weakref
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from support.nodes import KEYLANE, environ
from support.receipts import NOON, ago, case_receipts, case_verdicts, receipt, validate
from support.system import System
from support.waiting import wait_until

from keylane.errors import Unreachable, UsageError
from keylane.receipts import Receipts
from keylane.streams.topics import ensure_topics

NO_DATABASE = {"KEYLANE_DATABASE_URL": None}


@pytest.fixture(scope="module")
def live(services, tmp_path_factory):
    with System(services, tmp_path_factory.mktemp("health")) as system:
        system.start("health", env=NO_DATABASE)
        yield system


def history(system, run_id):
    return [each["verdict"] for each in system.read("verdicts") if each["run_id"] == run_id]


def reaches(system, run_id, verdict, by=None):
    def reached():
        record = system.verdicts().get(run_id, {})
        return (record.get("verdict"), record.get("acknowledged_by")) == (verdict, by) and record

    return wait_until(reached, f"{run_id} to be {verdict}")


def settle(system):
    """Returns once all that was produced so far has been handled, on every partition."""
    for partition in (0, 1):
        before = len(system.messages("dead-letters"))
        system.produce("health", [b"marker"], partition=partition)
        system.messages("dead-letters", before + 1)


def status(run_id, state, at, **fields):
    return receipt("status", at, run_id, status=state, **fields)


def send(system, *records):
    system.produce("health", records, key=lambda each: f"w/{each['run_id']}")


def test_example_runs_under_any_key_in_any_order_with_duplicates(live):
    # Time is stretched, so that no verdict changes while a slow machine runs this.
    now, records = datetime.now(UTC), case_receipts() * 2
    records = [stretched(each, now, 100) for each in records]
    random.Random(1).shuffle(records)
    live.produce("health", records, key=lambda each: random.choice([None, "a", "b", "c"]))
    expected = case_verdicts()
    wait_until(
        lambda: expected.items() <= {k: v["verdict"] for k, v in live.verdicts().items()}.items()
    )
    listed = {each["run_id"]: each for each in live.json("health", env=NO_DATABASE)}
    assert {run_id: listed[run_id]["verdict"] for run_id in expected} == expected
    assert listed["queued-for-a-week"]["evidence"]["behind"] == "working"
    assert [each["run_id"] for each in live.json("health", "--verdict=cancelled")] == ["superseded"]
    assert live.cli("health", "nobody").returncode == 1


def stretched(record, now, factor):
    record = dict(record)
    for name in record.keys() & {"at", "deadline"}:
        record[name] = (now + (datetime.fromisoformat(record[name]) - NOON) * factor).isoformat()
    if record["kind"] == "status":
        record["stuck_after"] = 300 * factor
    if "heartbeat_timeout" in record:
        record["heartbeat_timeout"] *= factor
    return record


def test_bad_receipts_become_dead_letters_and_hold_nothing_up(live):
    before = len(live.messages("dead-letters"))
    bad = [b"\xff", None, receipt("heartbeat", v=2), receipt("heartbeat", ago(-200_000))]
    live.produce("health", [*bad, status("after-bad", "running", ago(0))], partition=0)
    reaches(live, "after-bad", "working")
    letters = live.messages("dead-letters", before + 4)[before:]
    headers = [{name: text.decode() for name, text in each.headers()} for each in letters]
    reasons = " ".join(each["keylane-reason"] for each in headers)
    assert all(cause in reasons for cause in ("not JSON", "empty", "$.v", "a day ahead"))
    assert b"\xff" in [each.value() for each in letters]
    validate("dead-letter-headers", headers[0])


def test_a_client_takes_a_run_through_its_life(live):
    with Receipts(live.settings) as receipts:
        run = receipts.run("nightly/report", "life")
        run.running(expects=["report"])
        reaches(live, "life", "working")
        for number in range(20):
            run.heartbeat()
            run.progress("rows", number)
        receipts.flush()
        settle(live)
        run.wait("sign-off", owner="ana", deadline=ago(-600), resume_token="t1")
        reaches(live, "life", "waiting")
        run.close_wait("sign-off")
        run.effect("op1", "mail.send", "unknown")
        reaches(live, "life", "uncertain_effect")
        run.completed()
        run.deliverable("report", passed=True, evidence="sha256:ab")
        run.effect("op1", "mail.send", "verified", "reconciled")
        with pytest.raises(UsageError, match="timezone"):
            run.running(deadline=datetime(2030, 1, 1))
    record = reaches(live, "life", "healthy_complete")
    assert record["workflow_id"] == "nightly/report"
    assert record["evidence"].keys() >= {
        "progress",
        "wait",
        "effect",
        "deliverable",
        "heartbeat_at",
    }
    assert history(live, "life")[:2] == ["working", "waiting"]


def test_a_passed_deadline_changes_the_verdict_and_follow_prints_it(live):
    command = [*KEYLANE, "health", "timer", "--follow", "--json"]
    with subprocess.Popen(command, env=environ(live.env), stdout=subprocess.PIPE) as follower:
        try:
            send(live, status("timer", "running", ago(0)))
            assert json.loads(follower.stdout.readline())["verdict"] == "working"
            deadline = ago(-1)
            send(live, status("timer", "running", ago(0), deadline=deadline))
            change = json.loads(follower.stdout.readline())
        finally:
            follower.kill()
    assert change["verdict"] == "stuck"
    assert datetime.fromisoformat(change["at"]) > deadline


def test_an_acknowledgement_holds_until_the_verdict_changes(live):
    def acknowledged():
        return live.nodes[0].metrics().value("keylane_verdicts", verdict="acknowledged")

    send(live, status("seen", "running", ago(900)))
    reaches(live, "seen", "stuck")
    assert live.cli("health", "seen", "--acknowledge", "ana").returncode == 0
    reaches(live, "seen", "stuck", by="ana")
    wait_until(lambda: acknowledged() == 1)
    effect = {"run_id": "seen", "operation_id": "op", "target": "mail"}
    send(live, receipt("effect", ago(0), state="unknown", **effect))
    reaches(live, "seen", "uncertain_effect")
    [duplicate] = wait_until(
        lambda: [
            m.value() for m in live.messages("health") if b"acknowledged" in (m.value() or b"")
        ]
    )
    live.produce("health", [duplicate], key="w/seen")
    send(live, receipt("effect", ago(0), state="none", **effect))
    reaches(live, "seen", "stuck")
    wait_until(lambda: acknowledged() == 0)


def test_catching_up_after_a_kill_raises_no_false_alarm(system):
    node = system.start("health")
    limit = 3
    began = ago(0)
    send(system, *(status(f"r{n}", "running", began, stuck_after=limit) for n in range(6)))
    wait_until(lambda: len(system.verdicts()) == 6)
    node.kill()
    killed = ago(0)
    # While nobody listens, r0 falls silent. The others end in time, behind a long backlog.
    send(system, *(receipt("heartbeat", began, f"r{n % 6}") for n in range(40_000)))
    ended = began + timedelta(seconds=1)
    send(system, *(status(f"r{n}", "completed", ended) for n in range(1, 6)))
    wait_until(lambda: ago(limit) > began)
    system.start("health")
    reaches(system, "r0", "stuck")
    for n in range(1, 6):
        reaches(system, f"r{n}", "unverified")
    alarms = [each for each in system.read("verdicts") if each["verdict"] == "stuck"]
    alarmed = {each["run_id"] for each in alarms if datetime.fromisoformat(each["at"]) > killed}
    assert alarmed <= {"r0"}


def test_eviction(system):
    def evicted():
        return {each.key().decode() for each in system.messages("verdicts") if not each.value()}

    ensure_topics(system.settings)
    system.start("health", env={"KEYLANE_RETENTION_DAYS": 1 / 86400})
    # These were held up for far longer than the retention.
    done = [status("done", "running", ago(9000)), status("done", "completed", ago(8000))]
    wrong = status("wrong", "completed", ago(8000), expects=["report"])
    send(system, *done, wrong, status("queued", "queued", ago(9000)))
    reaches(system, "wrong", "false_success")
    wait_until(lambda: evicted() == {"w/done"})
    assert history(system, "done")[-1] == "unverified"

    seen = history(system, "done")
    send(system, *done, status("later", "cancelled", ago(9500)))
    wait_until(lambda: evicted() == {"w/done", "w/later"})
    assert history(system, "done") == seen
    assert {each["run_id"] for each in system.json("health")} == {"wrong", "queued"}

    send(system, receipt("acknowledged", ago(0), "wrong", verdict="false_success", by="ana"))
    wait_until(lambda: "w/wrong" in evicted())
    recheck = {"check": "report", "passed": False, "method": "deterministic"}
    send(system, receipt("deliverable", ago(0), "done", **recheck))
    reaches(system, "done", "false_success")


def test_an_environment_that_never_ran_is_named(system):
    assert "There is no topic" in system.cli("health", "--follow").stderr
    receipts = Receipts(system.settings)
    receipts.run("w", "r").heartbeat()
    with pytest.raises(Unreachable, match=f"{system.environment}.health"):
        receipts.close(timeout=0.2)


def test_a_client_that_was_closed_too_early_still_delivers_and_is_then_freed(live):
    receipts = Receipts(live.settings)
    receipts.run("w", "closed-early").completed()
    with suppress(Unreachable):
        receipts.close(timeout=0)
    client = weakref.ref(receipts)
    del receipts
    wait_until(lambda: "closed-early" in live.verdicts(), "its verdict")

    def is_freed():
        Receipts(live.settings).close()
        gc.collect()
        return client() is None

    wait_until(is_freed, "a later client to free it")
