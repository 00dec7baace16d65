"""kill -9 at each point of a deferred call and of its linked run, and lost or restored stores."""

import pytest
from agents.approvals.desk import Desk, usual
from support.backups import delete_topics, dump, restore
from support.chats import Held
from support.provider import says
from support.waiting import wait_until

from keylane.errors import Conflict
from keylane.operations import waits
from keylane.store.outbox import outgoing_in

pytestmark = pytest.mark.outage

IN_TOOLS = [f"{when} {what}" for what in ("notice", "refund") for when in ("before", "after")]
IN_REQUESTS = {"first request": 1, "told": 3, "linked request": 7}  # by the number of messages
POINTS = [*IN_TOOLS, *IN_REQUESTS, "open", "decided while nothing is up"]
IN_LINKED_RUN = ("before refund", "after refund", "linked request")


@pytest.fixture
def desk(services, tmp_path):
    with Desk(services, tmp_path) as desk:
        desk.chat("chat")
        yield desk


def test_a_kill_at_any_point_leaves_one_approval_one_linked_run_and_one_call(desk):
    held = {point: Held(says("lost")) for point in IN_REQUESTS}

    def model(request):
        point = request.texts[0].removeprefix("refund ")
        return (
            held[point](request) if IN_REQUESTS.get(point) == len(request.texts) else usual(request)
        )

    desk.script("chat", model)
    node = desk.start(env={"DOOMED": 1})
    sent = {point: desk.refund("chat", point) for point in POINTS}
    for point in IN_LINKED_RUN:
        desk.approve(sent[point])
    for point in IN_TOOLS:
        wait_until((desk.world / f"{point}.reached").exists, what=point)
    for each in held.values():
        each.asked()
    for point in POINTS[-2:]:
        sent[point].result()
    node.kill()

    desk.script("chat", usual)
    for each in held.values():
        each.release()
    desk.approve(sent[POINTS[-1]])
    desk.start()
    for point in set(POINTS[:-1]).difference(IN_LINKED_RUN):
        desk.approve(sent[point])
    desk.results(2 * len(POINTS))
    for point, first in sent.items():
        assert [it["output"] for it in desk.linked(first)] == ["refunded"], point
        assert (desk.times(point), desk.times(point, "notice")) == (1, 1), point
        assert len(desk.stored("chat", point)) == 8, point
        first.judged("unverified")
    assert waits.list_approvals(desk.db) == []


def test_a_recovery_neither_repeats_a_linked_run_nor_loses_one(desk, tmp_path):
    node = desk.start()
    made, still_open, lost = (desk.refund("chat", order) for order in ("made", "open", "lost"))
    desk.results(3)
    backup, token = dump(desk, tmp_path / "dump"), desk.approval(made)
    desk.approve(made).result()
    (newer := desk.refund("chat", "newer")).judged("waiting")
    newer.result()
    node.stop()
    vars(desk).pop("db").close()
    restore(desk, backup)
    desk.json("recover")
    with pytest.raises(Conflict, match="already decided: approved"):
        waits.decide_approval(desk.db, token, True, "ana")
    node = desk.start()
    newer.judged("uncertain")  # nobody can decide its approval any more
    still_open.judged("waiting")
    node.stop()

    desk.approve(lost)
    desk.db.execute("delete from outbox")  # as once it has been sent
    delete_topics(desk, "commands", "health", "evidence", "verdicts")
    desk.json("recover")
    desk.start()
    [result] = wait_until(lambda: desk.linked(lost), what="the lost run")
    assert (result["output"], desk.times("lost"), desk.times("made")) == ("refunded", 1, 1)
    assert len(desk.linked(made)) == 1
    still_open.judged("waiting")


@pytest.mark.parametrize("health_has", ["its decision", "nothing"])
def test_a_forgotten_approval_with_no_linked_run_is_not_green(desk, tmp_path, health_has):
    node = desk.start()
    backup = dump(desk, tmp_path / "dump")
    answered, forgotten = (desk.refund("chat", order) for order in ("answered", "forgotten"))
    desk.approve(answered).result()
    forgotten.result()
    forgotten.judged("waiting")
    answered.judged("unverified")
    node.stop()
    if health_has == "its decision":  # as if a relay died between its two topics
        desk.approve(forgotten)
        for (parcel,) in desk.db.execute("select parcel from outbox").fetchall():
            for topic, key, value in outgoing_in(parcel):
                desk.produce(topic, [value] if topic == "health" else [], key=key)
    else:
        delete_topics(desk, "health", "evidence", "verdicts")
    vars(desk).pop("db").close()
    restore(desk, backup)
    desk.json("recover")
    desk.start()
    forgotten.judged("uncertain")
    answered.judged("unverified")
