"""A family on real Kafka and PostgreSQL: its cycles, health, surfaces, erasure and retention."""

import re
import threading

import httpx
import pytest
from engine.children.family_project import do
from engine.children.family_world import FamilyWorld
from support.waiting import wait_until
from support.world import Sent

from keylane.operations import agents, control, retention, waits
from keylane.operations.erasure import erasing
from keylane.operations.finding.children import list_children
from keylane.operations.runs import find
from keylane.store.database import scalar
from keylane.testing import Sandbox

TOKEN = "an-operators-token-for-families"
ASKING = """
from keylane import StepFailed, tool
from keylane.tools import trigger_agent


@tool(read_only=True)
async def ask(payload: dict):
    try:
        return (await trigger_agent("asker", {}))["response"]
    except StepFailed as error:
        return str(error)
"""


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with FamilyWorld(
        services, tmp_path_factory.mktemp("families"), {"KEYLANE_API_TOKEN": TOKEN}
    ) as it:
        it.agent("hanging", "plain", health={"stuck_after": 1})
        it.write({"tools/asking.py": ASKING})
        it.agent("asker", "", tool_name="asking.ask", max_concurrent_runs=2)
        it.node = it.start()
        yield it


def children_of(world, run_id, count=1):
    def listed():
        found = list_children(world.db, run_id)
        return len(found) >= count and found

    return wait_until(listed, "its children")


def child_of(world, parent):
    return Sent(world, children_of(world, parent.run_id)[0].run_id, {"key": None})


def go(world, sent):
    sent.show()
    waits.signal(world.db, world.artifacts, sent.run_id, "go", b"1", "ana")


def is_stored(world, run_id):
    return bool(scalar(world.db, "select count(*) from journal where run_id = %s", [run_id]))


def test_a_wait_in_its_own_lane_is_refused_and_a_start_there_is_not(world):
    own = do(key="own")
    deep = do(["try", "agent", "child", own])
    steps = ["try", "agent", "child", own], ["agent", "hasty", deep], ["start", "child", own]
    sent = world.send("child", *steps, key="own")
    direct, [indirect], started = sent.result()["output"]
    me = f"child (run {sent.run_id})"
    assert f"awaiting child would close a cycle of lanes: {me} -> {me}." in direct
    assert re.search(rf"lanes: (hasty \(run \w+\)) -> {re.escape(me)} -> \1\.", indirect)
    result = Sent(world, started, own).result()
    assert (result["status"], result["context"]["parent_run_id"]) == ("completed", sent.run_id)
    assert sent.show()["children"] == {"completed": 2, "refused": 1}


def test_of_two_families_that_await_each_others_lanes_one_is_refused(world):
    pair = [
        world.send("child", ["signal", "go"], ["try", "agent", "child", do(key=other)], key=own)
        for own, other in ("ab", "ba")
    ]
    for each in pair:
        each.reaches("waiting")
    for each in pair:
        go(world, each)
    [refusal] = [it for each in pair if (it := each.result()["output"][1])]
    assert "cycle of lanes" in refusal and all(each.run_id in refusal for each in pair)


def test_tools_that_wait_may_not_use_up_the_slots_that_their_children_need(world):
    real = world.send("asker").result()["output"]
    for refusal in (real, Sandbox(world.settings.directory).run("asker", {}).output):
        assert "cycle of slots" in refusal and "asker (max_concurrent_runs: 2)" in refusal
    assert world.node.metrics().value("keylane_refused_children_total", agent="asker") == 1


def test_a_child_that_its_busy_lane_drops_closes_no_cycle(world):
    sent = world.send("dropper", ["try", "agent", "dropper", do(key="d")], key="d")
    assert "dropped by its agent's concurrency rule" in sent.result()["output"][0]


def test_a_grandchilds_trouble_shows_in_every_run_above_it(world):
    hang = {"id": "hang", "key": "hang", "do": ["gate"]}
    sent = world.send("child", ["agent", "hasty", do(["agent", "hanging", hang])])
    child = child_of(world, sent)
    grandchild = child_of(world, child)
    cause = f"run {grandchild.run_id} "  # is stuck, or on a busy machine is silent in a write
    reason = sent.judged("stuck")["reason"]
    assert reason.startswith(f"its child run {child.run_id} is held up, because {cause}")
    assert child.judged("stuck")["reason"].startswith(f"its child {cause}")
    wait_until(lambda: cause in sent.show()["why_waiting"], "the copy of its verdict")
    assert grandchild.show()["root_run_id"] == sent.run_id
    (world.world / "hang.open").touch()
    sent.judged("unverified")


def test_a_parent_is_stuck_only_while_its_child_cannot_start(world):
    agents.set_paused(world.db, "pricer", True, "ana")
    sent = world.send("child", ["agent", "pricer", {"sku": "a", "price": 1}])
    child = child_of(world, sent)
    child.reaches("queued")
    assert sent.judged("waiting")["reason"] == f"it awaits its child run {child.run_id}"
    shown = sent.reaches("waiting")
    assert (shown["waits_for"], shown["children"]) == (["child"], {"queued": 1})
    quarantine = "update live set quarantine = %s where run_id = %s"
    world.db.execute(quarantine, ['["its agent was removed"]', child.run_id])
    reason = f"its child run {child.run_id} cannot start: it is quarantined"
    assert sent.judged("stuck")["reason"] == reason
    world.db.execute(quarantine, [None, child.run_id])
    sent.judged("waiting")
    agents.set_paused(world.db, "pricer", False, "ana")
    sent.judged("unverified")


def test_the_commands_the_api_and_the_pages_show_a_family(world):
    many = (["agent", "doubler", {"n": n}] for n in range(52))
    sent = world.send("child", ["all", *many], ["start", "doubler", {"n": 1}, 3600])
    assert sent.result()["status"] == "completed"
    *done, delayed = (each.run_id for each in children_of(world, sent.run_id, 53))
    text = world.cli("runs", "show", sent.run_id).stdout
    assert done[19] in text and f"of 53. See `keylane runs children {sent.run_id}`" in text
    listed = world.json("runs", "list", "--parent", sent.run_id)
    assert sorted(each["run_id"] for each in listed) == done
    [found] = world.json("runs", "children", sent.run_id, "--status", "delayed")
    assert (found["run_id"], found["awaited"], bool(found["due_at"])) == (delayed, False, True)

    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(
        base_url=world.node.url, headers=headers, trust_env=False, timeout=60
    ) as http:
        path = f"/runs/{sent.run_id}"
        first = http.get(f"/api/v1{path}/children", params={"limit": 50}).json()
        rest = http.get(f"/api/v1{path}/children", params={"cursor": first["next"]}).json()
        assert [each["run_id"] for each in first["items"] + rest["items"]] == [*done, delayed]
        assert (first["total"], rest["next"]) == (53, None)
        assert http.get("/api/v1/runs", params={"parent": "nobody"}).status_code == 404

        def rows(**asked):
            return re.findall(r'id="child-(\w+)"', http.get(path, params=asked).text)

        assert (rows(), rows(children="delayed")) == (done[:50], [delayed])
        assert "not known yet" in http.get(path, params={"children": "delayed"}).text
        assert "<dt>Created</dt>" not in http.get(f"/runs/{delayed}").text
        assert rows(cursor=done[49]) == [*done[50:], delayed]
        assert f'href="{path}"' in http.get(f"/runs/{done[0]}").text
        assert done[-1] in http.get("/runs", params={"parent": sent.run_id}).text
        gauge = 'keylane_open_children{agent="doubler",state="delayed"} 1.0'
        wait_until(lambda: gauge in http.get("/metrics").text, "the gauge")


def test_a_childs_retry_answers_for_it_after_its_parent_has_ended(world):
    sent = world.send("child", ["agent", "hasty", do(["fail_until", "mended"])], key="ended")
    assert sent.result()["status"] == "failed"
    first = world.retry(child_of(world, sent))
    assert first.result()["status"] == "failed"
    assert first.run_id in {
        it["run_id"] for it in world.json("runs", "list", "--parent", sent.run_id)
    }
    world.open("mended")
    assert (second := world.retry(first)).result()["status"] == "completed"
    [child] = children_of(world, sent.run_id)
    assert (child.status, child.answered_by, child.error) == ("completed", second.run_id, None)


def test_a_retry_that_awaits_a_child_says_so(world):
    steps = ["fail_until", "later"], ["agent", "hasty", do(["signal", "go"])]
    sent = world.send("child", *steps, key="says")
    assert sent.result()["status"] == "failed"
    world.open("later")
    assert "waits for its child run of hasty" in world.cli("runs", "retry", sent.run_id).stderr


def holds(world, text):
    """The tables that have this text."""
    tables = world.db.execute("select tablename from pg_tables where schemaname = current_schema()")
    count = "select count(*) from {} t where strpos(t::text, %s) > 0"
    return [name for (name,) in tables.fetchall() if scalar(world.db, count.format(name), [text])]


def test_an_erasure_reaches_children_whatever_their_keys(world):
    secret = {"n": 1, "address": "Elm Street"}
    waiting = do(["start", "doubler", secret, 3600], ["signal", "go"], **secret)
    steps = ["agent", "doubler", secret], ["agent", "hasty", waiting]
    sent = world.send("child", *steps, key="ana")
    children_of(world, children_of(world, sent.run_id, 2)[1].run_id)
    reminders = (["start", "child", do(key=key, note=f"Dear {key}"), 3600] for key in ("ana", "bo"))
    nightly = world.send("parent", *reminders)
    nightly.result()
    [found] = erasing.preview(world.settings, world.db, "ana").agents
    assert (found.agent_name, found.runs, found.children, found.arriving) == ("child", 1, 3, 1)
    report = erasing.erase(world.settings, world.db, "ana", "dpo", patience=60)
    assert (report.ok, report.runs) == (True, 3)
    assert "2 delayed child runs will never start." in report.notes
    assert holds(world, "Elm Street") == []
    assert nightly.show()["children"] == {"delayed": 1, "refused": 1}


@pytest.mark.outage
def test_retention_keeps_what_open_runs_need_and_an_erasure_still_finds_the_rest(world):
    def sweep():
        for _ in range(3):  # a child goes in the sweep after its parent's
            retention.sweep(world.db, world.artifacts, 1, threading.Event())

    steps = ["start", "doubler", {"n": 1}], ["agent", "doubler", {"n": 2}], ["signal", "go"]
    waiting = world.send("child", *steps)
    started, awaited = children_of(world, waiting.run_id, 2)
    last = do(["signal", "go"], address="Oak Lane")
    first = world.send("child", ["start", "hasty", do(["start", "hasty", last])], key="cy")
    middle = child_of(world, first)
    open_one = child_of(world, middle)
    for each in (first, middle, Sent(world, started.run_id, {"key": None})):
        each.reaches("completed")
    wait_until(lambda: waiting.show()["waits"][-1]["kind"] == "signal", "its last wait")
    wait_until(lambda: sweep() or not is_stored(world, first.run_id), "the first to be removed")
    kept = [is_stored(world, it.run_id) for it in (started, awaited, middle)]
    assert kept == [False, True, True]

    go(world, open_one)
    open_one.reaches("completed")
    late = "update ended set ended_at = now_us() + 3600e6 where run_id = %s"
    world.db.execute(late, [open_one.run_id])
    control.cancel(world.db, waiting.run_id, "ana")
    gone = middle, waiting, awaited
    wait_until(lambda: sweep() or not any(is_stored(world, it.run_id) for it in gone), "the rest")
    assert find(world.db, open_one.run_id)
    report = erasing.erase(world.settings, world.db, "cy", "dpo", patience=60)
    assert report.runs == 1
    assert holds(world, "Oak Lane") == []
    assert (
        scalar(world.db, "select count(*) from children where parent = %s", [waiting.run_id]) == 0
    )
