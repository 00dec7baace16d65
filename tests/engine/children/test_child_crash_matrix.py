"""Parents and children, each held at its own point, when `kill -9` hits or a store is lost."""

import random
from collections import Counter

import pytest
from engine.children.family_project import child, do
from engine.children.family_world import FamilyWorld
from support.backups import delete_topics, dump, restore
from support.waiting import wait_until

from keylane.errors import Conflict


@pytest.fixture
def world(services, tmp_path):
    with FamilyWorld(services, tmp_path) as world:
        yield world


def one_result_each(world, count):
    results = world.results(count)
    assert len({each["run_id"] for each in results}) == len(results) == count
    return {each["run_id"]: each for each in results}


@pytest.mark.outage
def test_a_kill_at_any_point_leaves_one_child_and_one_answer(world):
    def case(name, before=(), within=(), after=(), agent="child"):
        asked = child(["write", name], *within, agent=agent)
        return world.send("child", *before, asked, *after)

    scheduler, worker = world.start("router", "scheduler", wait=False), world.start("worker")
    world.pause("slow")
    cases = {
        "before": case("before", before=[["hold", "before"]]),
        "queued": case("queued", agent="slow"),
        "calling": case("calling", within=[["hold", "calling"]]),
        "waiting": case("waiting", within=[["signal", "go"]]),
        "ended": case("ended", within=[["signal", "never"]]),
        "cancelled": case("cancelled", within=[["signal", "never"]]),
        "answered": case("answered", after=[["hold", "answered"]]),
        "unsent": case("unsent", before=[["hold", "send"]]),
    }
    delayed = world.send("child", ["hold", "send"], ["start", "child", do(["write", "delayed"]), 2])
    for name in ("before", "calling", "answered", "send"):
        world.held(name)
    kids = {
        name: world.children(cases[name], 1)[0]
        for name in ("queued", "waiting", "ended", "cancelled")
    }
    for name, kid in kids.items():
        kid.reaches("queued" if name == "queued" else "waiting")
    delayed.reaches("running")
    scheduler.kill()
    world.open("send")
    cases["unsent"].reaches("waiting"), delayed.reaches("completed")

    worker.kill()
    world.cancel(kids["ended"], force=True)
    world.cancel(cases["cancelled"], force=True)
    world.signal(kids["waiting"], "go")
    world.pause("slow", False)
    for name in ("before", "calling", "answered"):
        world.open(name)
    world.start()

    results = one_result_each(world, 2 * (len(cases) + 1))
    ends = {name: results[sent.run_id] for name, sent in cases.items()}
    assert "it was cancelled by test" in ends.pop("ended")["error"]
    assert (
        ends.pop("cancelled")["status"]
        == results[kids["cancelled"].run_id]["status"]
        == "cancelled"
    )
    assert all([name] in [each[:1] for each in end["output"] if each] for name, end in ends.items())
    assert sorted(world.writes("")) == sorted([*cases, "delayed"])


@pytest.mark.outage
def test_ends_and_cancels_cross_while_workers_are_killed(world):
    chance, parents, each = random.Random(7), 30, 10
    world.start("router", "scheduler", "api", wait=False)
    workers = [world.start("worker", wait=False), world.start("worker")]
    kids = [child(["sleep", chance.random() * 4], key=f"k{n}") for n in range(parents * each)]
    sent = [world.send("child", ["all", *kids[n::parents]]) for n in range(parents)]
    for number, parent in enumerate(sent[::2]):
        world.children(parent, each)
        try:
            world.cancel(parent, force=bool(number % 2))
        except Conflict:  # it has ended
            continue
        if number % 5 == 0:
            workers.pop(0).kill()
            workers.append(world.start("worker", wait=False))
    results = one_result_each(world, parents * (each + 1))
    assert [results[it.run_id]["output"] for it in sent[1::2]] == [[[[None]] * each]] * (
        parents // 2
    )
    assert set(Counter(it["status"] for it in results.values())) == {"completed", "cancelled"}
    left = "select from children where awaited or answer is null union all select from child_news"
    wait_until(lambda: not world.db.execute(left).fetchall(), what="every child to be settled")
    assert not [node for node in world.nodes if "deadlock" in node.log]


@pytest.mark.outage
def test_a_restored_parent_joins_the_children_that_the_dump_lacks(world, tmp_path):
    node = world.start()
    later = ["start", "child", do(["write", "delayed"]), 2]
    asks = (
        child(["write", "done"]),
        ["start", "child", do(["write", "free"])],
        child(["signal", "go"]),
    )
    sent = world.send("parent", later, ["signal", "ask"], *asks)
    sent.reaches("waiting")
    backup = dump(world, tmp_path / "dump")
    world.signal(sent, "ask")
    world.results(3)
    [open_child] = [it for it in world.children(sent, 4) if it.show()["status"] != "completed"]
    open_child.reaches("waiting")
    node.stop()
    vars(world).pop("db").close()

    restore(world, backup)
    world.json("recover")
    vars(world).pop("sender")
    world.start()
    world.signal(sent, "ask"), world.signal(open_child, "go")
    output = sent.result()["output"]
    results = one_result_each(world, 5)
    assert (output[2], output[4]) == (["done"], [1]) and {output[0], output[3]} <= results.keys()
    assert sorted(world.writes("")) == ["delayed", "done", "free"]


@pytest.mark.outage
def test_the_children_of_a_retry_are_in_doubt_if_the_dump_lacks_the_earlier_ones(world, tmp_path):
    node = world.start()
    next_in_chain = ["start", "child", do(["write", "anew"]), 3600]
    family = child(child(["write", "paid"], agent="slow"), next_in_chain)
    sent = world.send("parent", ["hold", "ask"], family, ["fail_until", "mended"])
    world.held("ask")
    backup = dump(world, tmp_path / "dump")
    world.open("ask")
    assert sent.result()["status"] == "failed"
    node.stop()

    restore(world, backup)
    world.json("recover")
    vars(world).pop("sender")
    world.start()
    world.open("mended")
    again = world.retry(sent)
    wait_until(lambda: world.json("effects", "list") or len(world.writes("")) > 1, what="a doubt")
    assert world.writes("") == ["paid"]
    [effect] = world.json("effects", "list")
    world.json("effects", "resolve", effect["resume_token"], "--happened", '"paid"')
    assert (again.result()["status"], world.writes("")) == ("completed", ["paid"])
    [(delayed,)] = world.db.execute("select submit from children where due is not null")
    assert "restored_at" not in delayed  # or an agent that schedules itself would doubt for good


@pytest.mark.outage
def test_a_run_that_failed_and_was_retried_since_the_dump_is_not_retried_again(world, tmp_path):
    node = world.start()
    sent = world.send("parent", ["hold", "fail"], ["fail_until", "mended"])
    world.held("fail")
    backup = dump(world, tmp_path / "dump")
    world.open("fail")
    assert sent.result()["status"] == "failed"
    world.open("mended")
    (again := world.retry(sent)).result()
    node.stop()

    restore(world, backup)
    world.json("recover")
    with pytest.raises(Conflict, match=f"already retried, as {again.run_id}"):
        world.retry(sent)


@pytest.mark.outage
def test_a_child_whose_command_was_lost_is_sent_again(world):
    scheduler, worker = world.start("router", "scheduler", wait=False), world.start("worker")
    sent = world.send("parent", ["hold", "send"], child(["write", "a"]))
    world.held("send")
    scheduler.stop()
    world.open("send")
    sent.reaches("waiting")
    wait_until(lambda: not world.db.execute("select from outbox").fetchall(), what="the relay")
    worker.stop()
    delete_topics(world, "commands")
    world.json("recover")
    world.start()
    assert (sent.result()["output"], world.writes("")) == ([None, ["a"]], ["a"])
