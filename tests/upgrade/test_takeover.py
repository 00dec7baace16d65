"""Today's code starts on the stores that the release left, and finishes all that was open."""

import json
import shutil
from collections import Counter, defaultdict

import pytest
from support.as_dicts import runs, sessions, show_run, waits
from support.backups import delete_topics
from support.waiting import wait_until
from upgrade import samples
from upgrade.samples import ORDERS, SAMPLES, SHIPMENTS
from upgrade.shop import open_shop

from keylane.artifacts.store import Artifacts
from keylane.operations import agents, control
from keylane.store.database import open_connection

# The calls that are left to make, by event. `write_samples` shows how far each run had come.
CALLS_LEFT = {
    "retry": ["b"],
    "paused-run": ["handle"],
    "chain-open": ["file away"],
    "chat-open": ["refund"],
    "chat-new": ["wish 4"],
    "latest-1": ["b"],
    "latest-5": ["a"],
    "passed-to": ["a"],
    "single-1": ["b"],
    "approving": ["b"],
    "signalled": ["b"],
    "woken": ["b"],
    "sleeping": ["b"],
    "cut-idempotent": ["handle"],
}
BEHIND_THE_UNKNOWN = [
    *("queued-1", "queued-2", "queued-3"),
    *("in-dispatch", "in-commands", "in-events", "queued-new"),
]
ORDERS_READ, ORDERS_LEFT = ["order-1", "order-2"], ["order-3", "order-4", "order-5"]
NOT_COMPLETED = {
    "failed": {"timed-out", "retried", "rejected"},
    "cancelled": {
        *("cancelled", "long-sleep", "single-2", "single-3"),
        *("latest-2", "latest-3", "latest-4"),
    },
}


@pytest.mark.parametrize("lost", [None, "lanes"])
def test_open_work_of_every_kind_is_finished_once(services, tmp_path, lost):
    with open_shop(services, tmp_path) as shop:
        samples.load(shop)
        shutil.copy(SAMPLES / "calls.jsonl", shop.calls_path)
        earlier_calls = shop.calls()
        ids = json.loads((SAMPLES / "runs.json").read_text())
        if lost:
            delete_topics(shop, lost)
            shop.json("recover")
        shop.start()
        with open_connection(shop.settings) as db:
            add_events(shop, ids)
            check_that_waits_hold(db, ids)
            decide_everything(shop, db, ids)
            results = shop.results(len(ids) + len(ORDERS_READ + ORDERS_LEFT))
            check_results(shop, results, ids)
            check_calls(earlier_calls, shop.calls()[len(earlier_calls) :])
            check_session(shop, db)
            check_verdicts(shop, results)
            assert control.list_quarantined(db) == []
            assert waits.list_effects(db) == []
            listed = runs.list_runs(db, limit=1000)
            assert {run["run_id"]: run["status"] for run in listed} == {
                result["run_id"]: result["status"] for result in shop.results()
            }
        letters = shop.json("dead-letters", "list", "--all")
        assert sorted(letter["replayed"] for letter in letters) == [False, True]


def add_events(shop, ids):
    """Each meets state that the release stored: a lane, a held run, an event id or a session."""
    ids |= shop.send("plain", {"id": "queued-new", "key": "unknown"})
    ids |= shop.send("latest", {"id": "latest-5", "key": "k", "steps": ["a"]})
    ids |= shop.send("single", {"id": "single-3", "key": "k", "steps": ["a"]})
    ids |= shop.send("chat", {"id": "chat-new", "key": "ana", "wish": "wish 4"})
    orders = [{"id": name, "key": "customer"} for name in ("order-1", "order-5")]
    shop.produce(ORDERS, orders, key=b"customer\xff")


def check_that_waits_hold(db, ids):
    def statuses():
        by_id = {run["run_id"]: run["status"] for run in runs.list_runs(db, limit=1000)}
        assert "quarantined" not in by_id.values(), control.list_quarantined(db)
        return {name: by_id.get(run_id) for name, run_id in ids.items()}

    expected = {
        "completed": ["sleeping", "woken", "passed-to", "cut-reconcilable", "cut-idempotent"],
        "cancelled": ["latest-3", "latest-4", "single-3"],
        "waiting": ["unknown", "cut-plain", "long-sleep", "signalled", "approving", "chat-open"],
        "queued": [*BEHIND_THE_UNKNOWN, "paused-run", "latest-5", "chat-new"],
    }
    for status, names in expected.items():
        for name in names:
            wait_until(lambda n=name, s=status: statuses()[n] == s, what=f"{name} to be {status}")
    wait_until(lambda: len(waits.list_effects(db)) == 2, what="the cut-off call's doubt")
    assert {each["run_id"] for each in waits.list_effects(db)} == {ids["unknown"], ids["cut-plain"]}
    assert show_run(db, ids["long-sleep"])["status"] == "waiting"


def decide_everything(shop, db, ids):
    artifacts = Artifacts(shop.settings)
    approvals = waits.list_approvals(db)
    assert len(approvals) == 6
    for approval in approvals:
        waits.decide_approval(db, approval["resume_token"], True, "ben")
    names = {run_id: name for name, run_id in ids.items()}
    for effect in waits.list_effects(db):
        result = json.dumps({"id": names[effect["run_id"]]}).encode()
        waits.resolve_effect(db, artifacts, effect["operation_id"], True, result, "ben")
    waits.signal(db, artifacts, ids["signalled"], "go", b'"late"', "ben")
    agents.set_paused(db, "paused", False, "ben")
    control.cancel(db, ids["long-sleep"], "ben")
    # The retry has inherited a call of `write`, so its next one needs approval too.
    [approval] = wait_until(lambda: waits.list_approvals(db), what="the retry's second approval")
    assert approval["run_id"] == ids["retry"]
    waits.decide_approval(db, approval["resume_token"], True, "ben")


def check_results(shop, results, ids):
    names = {run_id: name for name, run_id in ids.items()}
    named = [(names.get(each["run_id"]) or each["output"]["id"], each) for each in results]
    assert Counter(name for name, _ in named) == Counter([*ids, *ORDERS_READ, *ORDERS_LEFT])
    by_name, by_status = dict(named), defaultdict(set)
    for name, result in named:
        by_status[result["status"]].add(name)
    del by_status["completed"]
    assert by_status == NOT_COMPLETED

    assert by_name["approving"]["output"]["outcomes"] == [69000, "A few words.", "ben", "kept", "b"]
    assert by_name["retry"]["output"]["outcomes"] == ["a", "ben", "b"]
    assert by_name["woken"]["output"]["outcomes"] == ["a", "now", "b"]
    assert by_name["cut-reconcilable"]["output"] == {"reconciled": True}
    assert by_name["chat-open"]["output"] == "Done: refund."
    assert by_name["latest-4"]["context"]["superseded_by"] == ids["latest-5"]

    outbound = [
        result["run_id"]
        for result in results
        if (result["agent_name"], result["status"]) == ("plain", "completed")
    ]
    assert Counter(each["run_id"] for each in shop.read(SHIPMENTS, len(outbound))) == Counter(
        outbound
    )


def check_calls(earlier, later):
    made = defaultdict(list)
    for call in later:
        made[call["id"]].append(call["what"])
    made["retry"] = made.pop("retried")  # a retry has the same event
    assert made == CALLS_LEFT | {name: ["handle"] for name in BEHIND_THE_UNKNOWN + ORDERS_LEFT}
    for lane in (BEHIND_THE_UNKNOWN, ORDERS_LEFT):
        assert [call["id"] for call in later if call["id"] in lane] == lane
    # Only the idempotent call is made again, and under the id that the release gave it.
    assert [call["id"] for call in later if call in earlier] == ["cut-idempotent"]


def check_session(shop, db):
    """No stored reply is asked for again, and the history is the release's."""
    asked = [request for request in shop.model.requests if request.tools]
    assert [request.roles[-1] for request in asked] == ["tool", "user", "tool"]
    for stored in ("A few words.", "Done: wish 2.", "Done: wish 3."):
        assert any(stored in (text or "") for text in asked[0].texts), asked[0].texts
    assert len(shop.model.requests) == len(asked) + 1  # the fourth run's summary
    assert [session["runs"] for session in sessions.list_sessions(db)] == [5]


def check_verdicts(shop, results):
    proven = {result["run_id"] for result in results if result["agent_name"] == "plain"}

    def settled():
        verdicts = shop.verdicts()
        return {run_id: verdict["evidence"]["status"] for run_id, verdict in verdicts.items()} == {
            result["run_id"]: result["status"] for result in results
        } and {verdicts[run_id]["verdict"] for run_id in proven} == {"healthy_complete"}

    wait_until(settled, what="every run's last verdict")
