"""What becomes of one call: its outcomes, retries, timeouts and checks, on one running node."""

import json
import re
from itertools import pairwise

import pytest
from support.waiting import wait_until
from support.world import World

from keylane.journal.values import digest
from keylane.operations import control, waits
from keylane.operations.agents import set_paused
from keylane.store.sql import SQL

FILES = {
    "tools/odd.py": """
        from pydantic import BaseModel, field_validator

        class Order(BaseModel):
            size: str

            @field_validator("size")
            def spelled_out(cls, size):
                return {"s": "small"}[size]

        class Faults(Exception):
            def __len__(self):
                return 0

        def validated(payload: Order):
            return payload.size

        def empty_fault(payload):
            raise Faults()
    """,
    "middleware/wrapped.py": """
        import json
        from keylane import StopProcessing
        from tools.script import log

        async def before(content, context):
            payload = json.loads(content["parts"][0]["text"])
            log("before", payload)
            if payload.get("refuse"):
                raise StopProcessing("refused at the door")
            if payload.get("break"):
                raise KeyError("tenant")
            context["token"] = "secret-" + payload["id"]
            content["parts"][0]["text"] = json.dumps(payload | {"returns": "rewritten"})
            return content

        def after(response, context):
            return {"response": response, "token": context["token"]}
    """,
    "middleware/renewed.py": """
        import time

        def before(content, context):
            context["token"] = time.monotonic_ns()
    """,
    "middleware/doorman.py": """
        import asyncio, os
        from pathlib import Path
        from tools.script import log

        async def before(content, context):
            first = not Path(os.environ["WORLD"], context["payload"]["id"] + ".log").exists()
            log("before", context["payload"])
            await asyncio.sleep(600 if first else 0)
    """,
    "hooks/hooked.py": """
        from keylane import AbortTool

        def before(tool_name, params, context):
            if params["payload"].get("abort"):
                raise AbortTool("aborted")
            return {"payload": params["payload"] | {"returns": tool_name}}

        async def after(tool_name, params, result, context):
            return [result, "seen"]
    """,
    "checks/world.py": """
        import os
        from pathlib import Path
        from keylane import Checked

        def delivered(output, context):
            answer = context["payload"]["check"]
            if answer == "raise":
                raise OSError("private detail")
            if answer == "file":
                return Path(os.environ["WORLD"], context["payload"]["id"] + ".open").exists()
            return Checked(True, "version 7") if answer == "evidence" else answer
    """,
}


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("world")) as world:
        for tool in ("plain", "reading", "idempotent", "reconciled", "verified", "hasty"):
            world.agent(tool, tool)
        world.agent("plain-async", "plain_async")
        world.agent("hasty-sync", "hasty_sync", max_concurrent_runs=1)
        world.agent("hasty-idempotent", "hasty_idempotent")
        world.agent("wrapped", "plain")
        world.agent("hooked", "plain")
        retries = {"initial_delay": 0, "rerun_middleware": True}
        world.agent("renewed", "plain", retry_options=retries)
        world.agent("checked", "plain", health={"deliverable": "world.delivered"})
        world.agent("reporting", "reporting", health={"stuck_after": 3})
        world.agent("limited-read", "reading", timeout=5, max_concurrent_runs=1)
        world.agent("limited-sync", "plain", timeout=5, max_concurrent_runs=1)
        world.agent("limited-async", "plain_async", timeout=5)
        world.agent("budgeted", "plain", timeout=5, retry_options={"initial_delay": 6})
        crowded = {"health": {"stuck_after": 1}, "retry_options": {"initial_delay": 3}}
        world.agent("crowded", "plain", max_concurrent_runs=1, **crowded)
        world.agent("doorman", "plain")
        world.agent("validated", "", tool_name="odd.validated")
        world.agent("empty-fault", "", tool_name="odd.empty_fault")
        for tool in ("plain", "reading"):  # a secret keeps a run off the fast path
            world.agent(f"{tool}-general", tool, secrets=["WORLD"])
        world.write(FILES)
        world.node = world.start()
        yield world


def effect(sent):
    [only] = sent.show()["effects"]
    return only["state"], only["evidence"]


@pytest.mark.parametrize("agent", ["plain", "plain-async"])
def test_a_result_carries_the_output_and_the_effect_is_verified(world, agent):
    output = {"text": "caf\u00e9 \x00 \x1e \U0001f600", "big": 2**70, "b": 1, "a": 2}
    sent = world.send(agent, returns=output, key="\x00")
    result = sent.result()
    assert (result["status"], result["error"]) == ("completed", None)
    assert list(result["output"].items()) == list(output.items())
    assert set(result["context"]) == {"run_id", "agent_name", "connector_id", "timestamp"}
    assert effect(sent) == ("verified", "returned")
    assert sent.show()["key"] == "\x00"
    sent.judged("unverified")
    assert [receipt["state"] for receipt in sent.receipts("effect")] == ["attempted", "verified"]


@pytest.mark.parametrize(
    ("agent", "do", "fields", "status", "calls", "state"),
    [
        ("reading", ["raise", "ok"], {}, "completed", 2, None),
        ("reading", ["raise"], {}, "failed", 3, None),
        ("idempotent", ["raise", "ok"], {}, "completed", 2, ("verified", "returned")),
        ("idempotent", ["raise", "transient"], {}, "failed", 3, ("unknown", None)),
        ("plain", ["raise", "ok"], {}, "failed", 1, ("unknown", None)),
        ("plain-async", ["exit", "ok"], {}, "failed", 1, ("unknown", None)),
        ("plain", ["transient", "ok"], {}, "completed", 2, ("verified", "returned")),
        ("plain", ["transient"], {}, "failed", 3, ("none", None)),
        ("plain", ["permanent", "ok"], {}, "failed", 1, ("none", None)),
        ("plain", ["stop"], {}, "completed", 1, ("verified", "returned")),
        ("idempotent", ["unstorable"], {}, "failed", 1, ("verified", "returned")),
        (
            "reconciled",
            ["raise"],
            {"destination": "happened"},
            "completed",
            1,
            ("verified", "reconciled"),
        ),
        (
            "reconciled",
            ["raise", "ok"],
            {"destination": "not"},
            "completed",
            2,
            ("verified", "returned"),
        ),
        ("reconciled", ["raise", "ok"], {}, "failed", 1, ("unknown", None)),
        ("verified", ["ok"], {"arrives": True}, "completed", 1, ("verified", "checked")),
        ("verified", ["ok"], {"arrives": False}, "failed", 1, ("unknown", None)),
        ("hasty-idempotent", ["gate", "ok"], {}, "completed", 2, ("verified", "returned")),
    ],
)
def test_what_follows_a_failure_depends_on_the_declaration(
    world, agent, do, fields, status, calls, state
):
    sent = world.send(agent, *do, **fields)
    successor = world.send(agent, key=sent.key, arrives=True)
    assert sent.result()["status"] == status
    assert len(sent.log()) == calls
    assert len({call["operation_id"] for call in sent.log()}) == 1
    assert (effect(sent) if sent.show()["effects"] else None) == state
    assert successor.result()["status"] == "completed"
    assert successor.log()[0]["at"] > sent.log()[-1]["at"]
    if state and state[0] == "unknown":
        sent.judged("uncertain_effect")


@pytest.mark.parametrize("tool", ["plain", "reading"])
@pytest.mark.parametrize("do", ["ok", "permanent", "stop"])
def test_the_fast_path_stores_and_reports_what_the_engine_does(world, tool, do):
    def trace(sent):
        result = sent.result()
        sent.judged("failed" if do == "permanent" else "unverified")
        journal = world.db.execute(SQL["read_journal"], {"run_id": sent.run_id}).fetchall()
        receipts = [each for each in sent.receipts() if each["kind"] != "heartbeat"]
        text = json.dumps([[json.loads(body) for (body,) in journal[1:]], receipts, result])
        varying = r'[0-9a-f]{16,}|"2\d{3}-[^"]+|"(spent|offset|partition)": \d+|-general'
        return re.sub(varying, "", text)

    fast, general = (world.send(agent, do, key=do) for agent in (tool, f"{tool}-general"))
    assert trace(fast) == trace(general)
    # The engine derives an operation id from the run's seed and a time. The fast path draws one.
    assert (has_derived_id(world, fast), has_derived_id(world, general)) == (False, True)


def has_derived_id(world, sent):
    _, (first,), *_ = world.db.execute(SQL["read_journal"], {"run_id": sent.run_id}).fetchall()
    started, asked, attempted = json.loads(first)["entries"]
    times = range(asked["at"], attempted["at"])
    ids = (digest(f"{started['seed']}/operation/{at}".encode()) for at in times)
    return asked["operation_id"] in ids


def test_a_validator_that_raises_fails_only_its_own_run(world):
    set_paused(world.db, "validated", True, "ana")
    queue = [world.send("validated", key="one", size=size) for size in "xsxs"]
    queue[-1].reaches("queued")
    set_paused(world.db, "validated", False, "ana")
    assert [each.result()["output"] for each in queue] == [None, "small", None, "small"]
    assert "a validator raised KeyError" in queue[2].result()["error"]


def test_an_exception_that_is_false_is_no_success(world):
    sent = world.send("empty-fault")
    assert (sent.result()["status"], effect(sent)) == ("failed", ("unknown", None))


def journal_commits(world, sent):
    rows = "select xmin::text from journal where run_id = %s order by n"
    return [commit for (commit,) in world.db.execute(rows, [sent.run_id])]


def test_a_busy_keys_run_stores_its_attempt_with_the_end_of_the_one_before(world):
    gate = world.send("plain", "gate").started()
    queue = [world.send("plain", key=gate.key) for _ in range(20)]
    queue[-1].reaches("queued")
    gate.open()
    for earlier, later in pairwise(each.result() for each in queue):
        assert earlier["ended_at"] <= later["started_at"]
    assert [len(each.log()) for each in queue] == [1] * 20
    # Not all of them: on a busy machine, a call may be slow enough to leave the fast path.
    *_, joined = (
        later
        for earlier, later in pairwise(queue)
        if journal_commits(world, earlier)[-1] == journal_commits(world, later)[1]
    )
    assert effect(joined) == ("verified", "returned")
    joined.judged("unverified")
    assert [receipt["state"] for receipt in joined.receipts("effect")] == ["attempted", "verified"]


def test_an_undeclared_failure_says_what_to_declare_and_can_be_resolved_afterwards(world):
    sent = world.send("plain", "raise")
    error = sent.result()["error"]
    assert "ValueError: the line dropped" in error
    assert "idempotent=True" in error
    [listed] = [each for each in world.json("effects", "list") if each["run_id"] == sent.run_id]
    assert (listed["state"], listed["target"]) == ("unknown", "script.plain")
    assert listed["request"]["payload"]["id"] == sent.payload["id"]

    world.json("effects", "resolve", listed["operation_id"], "--not-happened")
    sent.judged("failed")
    assert effect(sent) == ("none", "operator")
    again = world.cli("effects", "resolve", listed["operation_id"], "--happened")
    assert again.returncode == 1
    assert "already decided" in again.stderr


def test_retries_back_off_and_honour_the_destinations_wish(world):
    doubling = world.send("plain", "transient")
    asked = world.send("plain", "transient", "ok", retry_after=1.5)
    doubling.result(), asked.result()
    first, second = (b["at"] - a["at"] for a, b in pairwise(doubling.log()))
    assert first >= 0.1
    assert second >= 0.2
    assert asked.log()[1]["at"] - asked.log()[0]["at"] >= 1.5
    asked.judged("unverified")
    assert [receipt["state"] for receipt in asked.receipts("wait")] == ["open", "closed"]


def test_no_retry_is_begun_that_the_timeout_cannot_fit(world):
    sent = world.send("budgeted", "transient", "ok")
    assert "no time was left" in sent.result()["error"]
    assert len(sent.log()) == 1


def test_a_cut_off_write_is_given_time_to_settle(world):
    sent = world.send("hasty-idempotent", "gate", "ok")
    sent.result()
    first, second = sent.log()
    assert second["at"] - first["at"] >= 0.7


@pytest.mark.parametrize(
    ("happened", "output", "calls"), [(True, "by hand", 1), (False, "done", 2)]
)
def test_a_cut_off_undeclared_call_waits_for_an_operator(world, happened, output, calls):
    sent = world.send("hasty", "gate", "ok")
    successor = world.send("hasty", key=sent.key)
    sent.judged("uncertain_effect")
    [unknown] = sent.reaches("waiting")["effects"]
    assert successor.show()["behind"] == sent.run_id
    result = b'"by hand"' if happened else None
    waits.resolve_effect(
        world.db, world.artifacts, unknown["operation_id"], happened, result, "ana"
    )
    assert sent.result()["output"] == output
    assert len(sent.log()) == calls
    assert successor.result()["status"] == "completed"
    sent.judged("unverified")


def test_a_thread_past_its_timeout_keeps_the_key_but_not_the_slot(world):
    hung = world.send("hasty-sync", "gate").started()
    successor, other = world.send("hasty-sync", key=hung.key), world.send("hasty-sync")
    assert other.result()["status"] == "completed"
    assert (hung.show()["status"], successor.log()) == ("waiting", [])
    assert hung.open().result()["output"] == "done"
    assert successor.result()["status"] == "completed"
    assert len(hung.log()) == 1


def test_a_runs_timeout(world):
    reading = world.send("limited-read", "gate").started()
    waiting = world.send("limited-read", 1, key=reading.key)
    thread = world.send("limited-sync", "gate").started()
    behind_thread, other = world.send("limited-sync", key=thread.key), world.send("limited-sync")
    task = world.send("limited-async", "gate")

    assert reading.result()["error"] == "timed out after 5 s"
    assert waiting.result()["status"] == "completed"  # its wait for the key did not count

    assert other.result()["status"] == "completed"
    assert (thread.show()["status"], behind_thread.log()) == ("waiting", [])
    assert thread.open().result()["error"] == "timed out after 5 s"
    assert effect(thread) == ("verified", "returned")
    assert behind_thread.result()["status"] == "completed"

    task.judged("uncertain_effect")
    [unknown] = task.reaches("waiting")["effects"]
    waits.resolve_effect(world.db, world.artifacts, unknown["operation_id"], False, None, "ana")
    assert task.result()["error"] == "timed out after 5 s"
    assert len(task.log()) == 1
    reading.open()


def test_middleware_shapes_the_input_the_context_and_the_response(world):
    sent = world.send("wrapped", "transient", "ok")
    token = f"secret-{sent.payload['id']}"
    assert sent.result()["output"] == {"response": "rewritten", "token": token}
    assert [call["token"] for call in sent.log()] == [token, token]
    assert len(sent.log("before")) == 1
    assert "token" not in sent.result()["context"]
    assert sent.show()["context"]["token"] == token


def test_middleware_can_stop_or_fail_a_run_before_its_tool(world):
    refused, broken = world.send("wrapped", refuse=True), world.send("wrapped", **{"break": True})
    assert (refused.result()["status"], refused.result()["output"]) == (
        "completed",
        "refused at the door",
    )
    assert broken.result()["error"] == "the `before` middleware failed: KeyError: 'tenant'"
    assert refused.log() == broken.log() == []


def test_rerun_middleware_renews_the_context_for_a_retry(world):
    sent = world.send("renewed", "transient", "ok")
    sent.result()
    first, second = (call["token"] for call in sent.log())
    assert first < second


def test_hooks_change_or_skip_the_call(world):
    changed, aborted = world.send("hooked"), world.send("hooked", abort=True)
    assert changed.result()["output"] == ["plain", "seen"]
    assert (aborted.result()["output"], aborted.log()) == ("aborted", [])


@pytest.mark.parametrize(
    ("answer", "verdict", "evidence"),
    [
        (True, "healthy_complete", None),
        ("evidence", "healthy_complete", "version 7"),
        (False, "false_success", None),
        ("raise", "false_success", "the check raised OSError"),
        ("not found", "false_success", "the check returned str, not a bool"),
        ({"passed": True, "confidence": 0.9}, "unverified", None),
    ],
)
def test_the_deliverable_check_decides_the_verdict(world, answer, verdict, evidence):
    sent = world.send("checked", check=answer)
    assert sent.result()["status"] == "completed"
    assert sent.judged(verdict)["evidence"]["deliverable"].get("evidence") == evidence


def test_a_false_success_can_be_checked_again(world):
    sent = world.send("checked", check="file")
    sent.judged("false_success")
    control.recheck(world.db, sent.open().run_id, "ana")
    sent.judged("healthy_complete")
    assert len(sent.log()) == 1


def test_only_new_progress_counts_and_the_lane_shows_what_waits_behind_a_stuck_run(world):
    advancing = world.send("reporting").started()
    looping = world.send("reporting", value="private words").started()
    behind = world.send("reporting", key=looping.key)
    wait_until(lambda: "progress" in looping.judged("stuck")["reason"])
    advancing.judged("working")
    assert behind.judged("queued")["evidence"]["behind"] == looping.run_id
    [lane] = [each for each in world.json("lanes") if each["key"] == looping.key]
    assert (lane["run_id"], lane["waiting"]) == (looping.run_id, 1)
    assert lane["oldest_wait_seconds"] > 0
    assert looping.receipts("heartbeat")
    [only] = looping.receipts("progress")
    assert "private" not in only["value"]

    control.recover(world.db, looping.run_id, "ana")
    looping.started(2)
    assert "one recovery" in world.cli("runs", "recover", looping.run_id).stderr
    for each in (advancing, looping, behind):
        each.open().result()
    advancing.judged("unverified")
    assert len(advancing.receipts("progress")) < advancing.result()["output"] / 10
    times = [each["at"] for each in advancing.receipts()]
    assert len(times) == len(set(times))


def test_a_recovery_runs_hung_middleware_again(world):
    sent = world.send("doorman")
    wait_until(lambda: sent.log("before"))
    control.recover(world.db, sent.run_id, "ana")
    assert sent.result()["status"] == "completed"
    assert (len(sent.log("before")), len(sent.log())) == (2, 1)


def test_a_woken_run_that_has_no_slot_is_waiting_and_goes_first(world):
    first = world.send("crowded", "gate").started()
    (woken := world.send("crowded", "transient", "ok")).reaches("queued")
    (holder := world.send("crowded", "gate")).reaches("queued")
    (fresh := world.send("crowded")).reaches("queued")
    first.open()
    holder.started()
    wait_until(lambda: woken.receipts("wait", slot=True))
    woken.judged("waiting")
    holder.open()
    assert woken.result()["ended_at"] < fresh.result()["started_at"]
    woken.judged("unverified")
    slot = [each["state"] for each in woken.receipts("wait", slot=True)]
    assert slot == ["open", "closed"]


def test_metrics_cover_the_run(world):
    world.send("plain").result()
    wanted = [
        "keylane_events_total",
        "keylane_runs_total",
        "keylane_queued_runs",
        "keylane_oldest_wait_seconds",
        "keylane_slots",
        "keylane_slots_used",
        "keylane_run_duration_seconds_count",
        "keylane_consumer_lag",
        "keylane_verdicts",
    ]
    metrics = wait_until(lambda: set(wanted) <= set(found := world.node.metrics()) and found)
    assert metrics.value("keylane_slots", agent="plain") == 10
    assert metrics.value("keylane_run_duration_seconds_count", agent="plain") >= 1
