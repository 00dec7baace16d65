"""Child runs on real Kafka and PostgreSQL."""

import pytest
from engine.children.family_project import child, do
from engine.children.family_world import FamilyWorld
from support.as_dicts import show_run
from support.system import LONG_LEASE

from keylane.errors import Conflict


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with FamilyWorld(services, tmp_path_factory.mktemp("children"), LONG_LEASE) as world:
        world.start()
        yield world


def test_a_parent_gets_its_childrens_outputs(world):
    """`parent` has one slot, which its child of the same agent needs."""
    sent = world.send(
        "parent",
        [
            "all",
            ["agent", "doubler", {"n": 2}],
            child(["context", "tenant"], ["context", "parent_run_id"], agent="parent"),
            ["repr", "agent", "pricer", {"sku": "a", "price": "1.50"}],
            ["repr", "agent", "quoter", {"sku": "a"}],
            ["length", "repr", *child(["big", 2_000_000])],
            ["try", *child(["fail_until", "never"])],
            ["try", "agent", "pricer", {"sku": "a"}],
        ],
        tenant="acme",
    )
    [[doubled, context, typed, quoted, size, failed, refused]] = sent.result()["output"]
    assert (doubled, context, size) == (4, ["acme", sent.run_id], 2_000_004)
    assert typed == "Line(sku='a', price=Decimal('1.50'))"
    assert quoted == "{'price': Decimal('1.50')}"
    assert "child failed" in failed and "never is missing" in failed
    assert "pricer cannot take this payload: price: Field required" in refused


def test_lane_rules_answer_for_a_child(world):
    def three(agent):
        steps = (["try", *child(["hold", "lanes"], agent=agent, key="k", n=n)] for n in range(3))
        return ["all", *steps]

    sent = world.send("parent", ["all", three("dropper"), three("newest"), three("batcher")])
    world.children(sent, 9)[-1].reaches("cancelled")
    world.open("lanes")
    [[dropped, replaced, collected]] = sent.result()["output"]
    assert dropped[0] == [None] and all("was dropped" in each for each in dropped[1:])
    assert replaced[0] == replaced[2] == [None] and "was superseded" in replaced[1]
    assert collected == [[0], [1, 2], [1, 2]]


def test_a_cancel_reaches_awaited_children_wherever_they_are(world):
    waiting = child(["undoing", ["write", "cancel-child"], ["signal", "never"]], key="c")
    everywhere = waiting, child(["write", "cancel-queued"], key="c"), child(["hold", "cancel"])
    free = ["start", "child", do(["signal", "go"])]
    sent = world.send(
        "parent", free, ["undoing", child(["write", "cancel-own"]), ["all", *everywhere]]
    )
    spared, *awaited = world.children(sent, 4)
    awaited[0].reaches("waiting"), awaited[1].reaches("queued"), world.held("cancel")
    world.cancel(sent)
    assert (sent.result()["status"], sent.result()["error"]) == ("cancelled", None)
    assert [each.result()["status"] for each in awaited] == ["cancelled"] * 3
    assert world.writes("cancel") == ["cancel-child", "cancel-own"]
    assert spared.show()["status"] == "waiting"


def test_a_cancel_spares_a_run_that_has_other_events(world):
    def ask(n):
        sent = world.send("parent", child(["hold", "shared"], agent="batcher", key="s", n=n))
        world.children(sent, 1)[0].show()
        return sent

    _, opener, joiner, last = map(ask, range(4))
    for each in (opener, joiner):
        world.cancel(each, force=True)
        assert each.result()["status"] == "cancelled"
    world.open("shared")
    assert last.result()["output"] == [[1, 2, 3]]


def test_a_child_is_cancelled_with_no_worker_of_its_own_and_wakes_its_parent(world):
    world.pause("slow")
    by_hand, by_parent = (world.send("parent", child(agent="slow")) for _ in range(2))
    [first], [second] = world.children(by_hand, 1), world.children(by_parent, 1)
    first.show(), second.show()
    world.cancel(first), world.cancel(by_parent, force=True)
    assert by_hand.result()["error"].endswith("did not complete: it was cancelled by test")
    assert second.result()["status"] == "cancelled"
    world.pause("slow", False)


def test_a_restarted_parent_hands_its_children_on(world):
    steps = child(["write", "restart-done"]), child(["write", "restart-open"], ["hold", "restart"])
    first = world.send("restless", *steps, key="r")
    world.held("restart")
    second = world.send("restless", key="r")
    assert first.result()["context"]["restarted_by"] == second.run_id
    world.open("restart")
    assert second.result()["output"] == [["restart-done"], ["restart-open", None]]
    assert world.writes("restart") == ["restart-done", "restart-open"]


def test_a_delayed_child_can_be_found_and_cancelled_and_holds_no_lane(world):
    def start(name, delay):
        return ["start", "newest", do(["write", name], key="d"), delay]

    now = child(["write", "delay-now"], agent="newest", key="d")
    sent = world.send("parent", start("delay-never", 3600), now, start("delay-soon", 0.3))
    late, _, soon = sent.result()["output"]
    shown = show_run(world.db, late)
    assert (shown["status"], shown["waits_for"]) == ("queued", ["delay"])
    node = world.nodes[0]
    for path in (f"/runs/{late}", f"/api/v1/runs/{late}", f"/api/v1/runs/{late}/logs"):
        assert (answer := node.get(path, world.token))[0] == 200, answer
    assert node.get(f"/api/v1/runs/{late}/result", world.token)[0] == 202
    with pytest.raises(Conflict, match="is delayed"):
        world.signal(sent := world.run(late), "go", wait=False)
    assert world.json("runs", "cancel", late)[0]["run_id"] == late
    assert sent.result()["status"] == "cancelled"
    assert world.run(soon).result()["status"] == "completed"
    assert world.writes("delay") == ["delay-now", "delay-soon"]


def test_a_retry_repeats_no_child_and_no_write(world):
    own = child(["write", "retry-own"], ["fail_until", "fixed"])
    theirs = child(["write", "retry-theirs"], ["fail_until", "fixed"])
    both = ["all", ["try", *own], ["try", *theirs]]
    sent = world.send("parent", child(["write", "retry-done"]), both, ["fail_until", "fixed"])
    assert sent.result()["status"] == "failed"
    _, failed, other = world.children(sent, 3)
    world.open("fixed")
    by_hand = world.retry(other)
    again = world.retry(sent)
    outputs = [["retry-done"], [["retry-own", None], ["retry-theirs", None]], None]
    assert again.result()["output"] == outputs
    assert sorted(world.writes("retry")) == ["retry-done", "retry-own", "retry-theirs"]
    successor, joined = world.children(again, 2)
    assert (failed.show()["retried_as"], joined.run_id) == (successor.run_id, by_hand.run_id)


def test_a_retry_does_not_wait_for_a_child_that_is_no_longer_kept(world):
    sent = world.send("parent", child(["fail_until", "gone"]))
    sent.result()
    for table in ("journal", "ended"):
        [gone] = world.children(sent, 1)
        world.db.execute(f"delete from {table} where run_id = %s", [gone.run_id])
    assert "no longer kept" in world.retry(sent).result()["error"]
