"""What operators do to a chat between a restart's request and its answer."""

import pytest
from support.chats import Chats, Held
from support.provider import calls, says
from support.waiting import wait_until

from keylane.errors import Conflict
from keylane.operations import control
from keylane.operations.erasure.erasing import erase
from keylane.operations.following import Follower
from keylane.operations.runs import find, list_runs
from keylane.store.database import connect

TOOLS = """
    import os, time
    from pathlib import Path
    from keylane import NotHappened, TransientError, tool

    def refund(amount: int, context):
        with Path(os.environ["WORLD"], context["payload"]["key"]).open("a") as file:
            file.write(f"{amount}\\n")
        return f"refunded {amount}"

    @tool(reconcile=lambda: NotHappened(), settle=0)
    def flaky(context):
        refund(1, context)
        while Path(os.environ["WORLD"], "shut").exists():
            time.sleep(0.01)
        raise TransientError("not now") if context["payload"]["refuses"] else OSError("reset")
"""
PAY = ("refund", {"amount": 50})


@pytest.fixture(scope="module")
def desk(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("support")) as desk:
        desk.write({"tools/desk.py": TOOLS})
        rule = {"key": "key", "on_conflict": "collect", "restart": True, "max_wait": 600}
        shared = {"tools": ["desk.refund", "desk.flaky"], "subject": "by"}
        desk.llm("eager", concurrency=rule, retry_options={"initial_delay": 0}, **shared)
        desk.llm("patient", concurrency=rule | {"debounce": 300, "max_events": 3}, **shared)
        desk.start()
        yield desk


def refunds(desk, key):
    return path.read_text().split() if (path := desk.world / key).exists() else []


def followed(desk, sent):
    follower = Follower([sent.run_id], lambda _: None, desk.artifacts)
    return lambda: follower.look(lambda: connect(desk.settings))


@pytest.mark.parametrize("refuses", [True, False])
def test_an_interrupted_run_does_not_make_a_write_again_that_had_no_effect(desk, refuses):
    key = f"flaky-{refuses}"
    desk.script("eager", [calls(("flaky", {})), says("done"), says("done")])
    (shut := desk.world / "shut").touch()
    first = desk.ask("eager", key=key, text="refund it", refuses=refuses)
    wait_until(lambda: refunds(desk, key))
    second = desk.ask("eager", key=key, text="no, do not")
    wait_until(lambda: "interrupted" in [line["event"] for line in first.show()["history"]])
    # Once the worker has answered a later event, it has had its mail about this one.
    desk.script("patient", [says("-")])
    opener, *_ = [desk.ask("patient", key=key, text=n) for n in range(3)]
    opener.result()
    shut.unlink()
    assert second.result()["output"] == "done"
    assert refunds(desk, key) == ["1"]
    with pytest.raises(Conflict, match=f"restarted.*{second.run_id}"):
        control.retry(desk.db, first.run_id, "ana")


def test_erasing_a_waiting_restart_gives_the_interrupted_events_back(desk):
    slow = Held(says("stale"))
    model = desk.script("eager", [calls(PAY), slow, calls(PAY), says("paid")])
    bob = desk.ask("eager", key="group", by="bob", text="refund 50")
    slow.asked()
    assert desk.cli("agents", "pause", "eager").returncode == 0
    ann = desk.ask("eager", key="group", by="ann", text="a secret")
    assert bob.result()["context"]["restarted_by"] == ann.run_id
    slow.release()
    assert erase(desk.settings, desk.db, "ann", "ana").runs == 1
    assert desk.cli("agents", "resume", "eager").returncode == 0

    heir = find(desk.db, bob.run_id).row.retried_as
    assert heir
    [answer] = wait_until(followed(desk, bob))
    assert (answer.run_id, answer.output) == (heir, "paid")
    assert "refund 50" in model.requests[2].texts[-1]
    assert "a secret" not in str([each.texts for each in model.requests])
    assert refunds(desk, "group") == ["50"]
    wait_until(lambda: bob.receipts("status")[-1].get("continued_in") == heir)


def test_erasing_the_one_person_of_a_restart_runs_nothing_again(desk):
    desk.script("eager", [slow := Held(says("stale"))])
    first = desk.ask("eager", key="alone", by="cyd", text="hi")
    slow.asked()
    assert desk.cli("agents", "pause", "eager").returncode == 0
    desk.ask("eager", key="alone", by="cyd", text="my parcel").show()
    first.result()
    slow.release()
    report = erase(desk.settings, desk.db, "cyd", "ana")
    assert desk.cli("agents", "resume", "eager").returncode == 0
    assert (report.runs, report.runs_left) == (2, 0)
    assert list_runs(desk.db, key="alone") == []


def test_a_collected_event_is_followed_through_cancels_and_erasures(desk):
    desk.script("patient", [says("for eve")])
    opener = desk.ask("patient", key="waits", by="dan", text="one")
    joined = desk.ask("patient", key="waits", by="eve", text="two")
    joined.result()
    with pytest.raises(Conflict, match=f"collected.*{opener.run_id}"):
        control.cancel(desk.db, joined.run_id, "ana")
    erase(desk.settings, desk.db, "dan", "ana")
    heir = joined.show()["collected_into"]
    assert heir != opener.run_id
    wait_until(lambda: joined.receipts("status")[-1].get("continued_in") == heir)

    desk.ask("patient", key="stays", by="fay", text="one")
    erased = desk.ask("patient", key="stays", by="gil", text="two")
    erased.result()
    look = followed(desk, erased)
    assert look() == []
    erase(desk.settings, desk.db, "gil", "ana")
    assert wait_until(look)[0].error == "the run was erased"
