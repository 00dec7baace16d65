"""Signals for a key, from Kafka and from the API, through a real node."""

import json
from datetime import UTC, datetime

import pytest
from lanes.orders import AGENT, Orders
from support.delivery import call
from support.waiting import wait_until

from keylane.operations import control
from keylane.operations.connectors import peeking, rewinding
from keylane.operations.erasure import erasing
from keylane.operations.signals.sending import signal_key
from keylane.project.loader import load_project


@pytest.fixture(scope="module")
def orders(services, tmp_path_factory):
    with Orders(services, tmp_path_factory.mktemp("orders")) as orders:
        orders.start()
        yield orders


def api(orders, method, path, body=None, once=None, status=200):
    headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": once} if once else {})
    got, answer = call(orders, method, path, body, headers)
    assert got == status, answer
    return answer


def letter(orders, text):
    def found():
        items = api(orders, "GET", "/dead-letters")["items"]
        return [each for each in items if text in f"{each['reason']} {each['key']}"]

    [only] = wait_until(found, what=f"a letter with {text}")
    return only


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ("signals list --agent=ordr", "did you mean 'order'?"),
        ("state list --agent=ordr", "did you mean 'order'?"),
        ("state show ordr 1", "did you mean 'order'?"),
        ("signal order paid", "give --key."),
    ],
)
def test_a_mistyped_command_names_its_mistake(orders, command, ending):
    done = orders.cli(*command.split())
    assert done.returncode and done.stderr.strip().endswith(ending)


def test_payments_reach_their_orders_early_or_late_in_order_and_once(orders):
    orders.pay(42, 1, 1, 2)
    orders.place("42", payments=3, event="e1")  # an event is no duplicate of a signal
    orders.awaiting("42")
    orders.pay("42", 2, 3, 4)
    assert orders.outputs(42) == [[1, 2, 3]]
    [left] = orders.kept(42, 1)
    assert (left.name, left.by, left.state) == ("paid", "payments", "kept")
    [listed] = orders.json("signals", "list", "--agent=order", "--key=42")
    assert listed["signal_id"] == left.signal_id
    assert api(orders, "GET", "/kept-signals?agent=order&key=42")["total"] == 1
    node, run_id = orders.nodes[0], orders.ends(42)[0]["run_id"]
    for page in "/inbox", f"/runs/{run_id}":
        assert f"kept-{left.signal_id}" in node.get(page, orders.token)[1]
    wait_until(lambda: node.metrics().value("keylane_kept_signals", agent="order"))
    assert node.metrics().value("keylane_events_total", agent="order", outcome="signal") >= 6
    orders.place(42)
    assert orders.outputs(42, 2)[1] == [4]


def test_a_retry_inherits_them_and_a_cancelled_run_leaves_them(orders):
    orders.open_gate("van", broken=True)
    orders.place("retried", after="van")
    orders.pay("retried", 1, 2)
    orders.place("cancelled", before="stock")
    orders.pay("cancelled", 1)
    [failed] = orders.ends("retried")
    orders.open_gate("van")
    control.retry(orders.db, failed["run_id"], "me")
    assert orders.outputs("retried", 2) == [None, [1]]
    orders.kept("retried", 1)

    orders.reached("stock")
    orders.kept("cancelled", 1)
    [run] = api(orders, "GET", "/runs?status=running")["items"]
    control.cancel(orders.db, run["run_id"], "me", force=True)
    orders.open_gate("stock")
    orders.place("cancelled")
    assert orders.outputs("cancelled", 2) == [None, [1]]


def test_the_api_and_the_command_signal_a_key_once(orders):
    path = "/agents/order/signals/paid?key=api"
    first = api(orders, "POST", path, {"n": 1}, once="a")
    again = api(orders, "POST", path, {"n": 1}, once="a")
    assert (first["state"], again["signal_id"]) == ("kept", first["signal_id"])
    orders.place("api", payments=2)
    [sent] = orders.json("signal", "order", "paid", '{"n": 2}', "--key=api")
    assert orders.outputs("api") == [[1, 2]]
    assert api(orders, "POST", path, {"n": 1}, once="a")["state"] == "taken"
    assert sent["key"] == "api"
    api(orders, "POST", "/agents/nobody/signals/paid?key=1", status=404)
    api(orders, "POST", f"{path}&keep_for=0", status=400)
    orders.kept("api", 0)


def test_a_signal_to_a_run_is_sent_once_for_its_idempotency_key(orders):
    orders.place("by id", payments=2)
    path = f"/runs/{orders.awaiting('by id')}/signals/paid"
    answers = [api(orders, "POST", path, {"n": 1}, once="a") for _ in range(2)]
    last = api(orders, "POST", path, {"n": 2}, once="b")
    assert (orders.outputs("by id"), answers[0]) == ([[1, 2]], answers[1])
    assert api(orders, "POST", path, {"n": 2}, once="b") == last
    api(orders, "POST", path, {"n": 3}, once="c", status=409)


def test_one_that_nobody_takes_is_a_dead_letter_that_replays_as_a_signal(orders):
    for key in "late", "never":  # a value may look like one of Keylane's newer records
        api(orders, "POST", f"/agents/order/signals/paid?key={key}&keep_for=0.01", {"n": 1, "v": 9})
    late, never = letter(orders, "s late"), letter(orders, "s never")
    assert late["reason"] == "no run took the signal 'paid' within 0.01 s"
    api(orders, "POST", f"/dead-letters/{never['letter_id']}/dismiss")
    orders.place("late")
    run_id = orders.awaiting("late")
    replayed = api(orders, "POST", f"/dead-letters/{late['letter_id']}/replay")
    assert [(it["became"], it["run_id"]) for it in replayed["outcomes"]] == [("signal", run_id)]
    assert orders.outputs("late") == [[1]]
    assert sum("no run took" in reason for reason, _ in orders.letters(2)) == 2


def test_a_record_without_its_key_is_a_dead_letter_of_that_connector_alone(orders):
    orders.produce(orders.shop, [{"type": "paid", "order": 5}])
    found = letter(orders, "order_id finds nothing")
    assert (found["connector"], found["agents"]) == ("payments", ["order"])
    replayed = api(orders, "POST", f"/dead-letters/{found['letter_id']}/replay")
    [outcome] = replayed["outcomes"]
    assert "order_id finds nothing" in outcome["reason"]
    [peeked], _ = peeking.peek(orders.settings, load_project(orders.directory), "payments", 1)
    assert "order_id finds nothing" in peeked.agents[0].reason


def test_a_rewind_sends_them_again_but_for_an_erased_persons(orders):
    since = datetime.now(UTC)
    orders.pay("rewound", 1, 1)
    orders.pay("person", 7)
    orders.kept("person", 1)
    erased = erasing.erase(orders.settings, orders.db, "person", "me")
    assert "Erased 1 signal" in erased.message
    rows = orders.db.execute("select s::text from key_signals s").fetchall()
    assert not [row for (row,) in rows if "person" in row]
    plan = rewinding.plan(orders.settings, load_project(orders.directory), "payments", since)
    [counts] = plan.report.agents
    assert (counts.signals, counts.duplicates, counts.runs) == (1, 1, 0)
    assert "through orders, which is rewound too" in plan.report.notes[0]
    rewinding.rewind(orders.settings, plan)
    orders.kept("rewound", 2)
    orders.pay("last", 1)
    orders.kept("last", 1)
    orders.kept("rewound", 2)
    orders.kept("person", 0)


@pytest.mark.outage
def test_they_follow_a_rename_and_an_erasure_finds_them_by_subject(services, tmp_path):
    with Orders(services, tmp_path) as orders:
        node = orders.start()
        orders.pay(1, 1)
        orders.kept(1, 1)
        node.stop()
        agent = AGENT.replace(
            "name: order", "name: sale\n    renamed_from: order\n    subject: who"
        )
        orders.write({"agents/order.yaml": agent})
        for path in orders.directory.glob("connectors/*"):
            path.write_text(path.read_text().replace("[order]", "[sale]"))
        node = orders.start()
        orders.pay(1, 2)
        orders.kept(1, 2)
        orders.place(1, payments=2)
        assert orders.outputs(1) == [[1, 2]]

        def send(key, keep_for=60, **value):
            text = json.dumps(value).encode()
            signal_key(orders.sender, "sale", key, "paid", text, "me", keep_for=keep_for)

        orders.place("hers", who="ada", payments=0)
        send("expired", 0.01, who="ada")
        for key, who in ("hers", None), ("hers", "bob"), ("other", "ada"), ("other", None):
            send(key, who=who)
        orders.kept("other", 2)
        orders.letters(1)
        node.stop()
        send("other", who="ada")  # it is still in Kafka
        erased = erasing.erase(orders.settings, orders.db, "ada", "me", patience=0)
        assert ("Erased 4 signals" in erased.message, erased.dead_letters) == (True, 1)
        orders.start()
        send("last")
        for key in "last", "hers", "other":
            orders.kept(key, 1)
