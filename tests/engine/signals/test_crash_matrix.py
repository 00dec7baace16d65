"""Signals for a key, with `kill -9` at each stage of their way. Each is taken once."""

import pytest
from lanes.orders import Orders
from support.waiting import wait_until

from keylane.operations.signals.sending import signal_key

pytestmark = pytest.mark.outage

POINTS = "early", "waiting", "while down", "taken", "unread", "arriving"


def test_each_is_taken_once_wherever_its_run_was(services, tmp_path):
    with Orders(services, tmp_path) as orders:
        kafka = orders.start("router", "scheduler", wait=False)
        worker = orders.start("worker")
        orders.pay("early", 1, 2)
        orders.place("waiting")
        orders.place("while down")
        orders.place("taken", after="taken")
        orders.pay("taken", 1, 2)
        orders.place("unread", before="unread")
        orders.pay("unread", 1, 2)
        orders.place("arriving", payments=200)
        for key in "waiting", "while down", "arriving":
            orders.awaiting(key)
        for gate in "taken", "unread":
            orders.reached(gate)
        orders.kept("unread", 2)
        signal_key(orders.sender, "order", "k", "paid", b"1", "me", keep_for=0.01)
        orders.letters(1)
        orders.pay("arriving", *range(1, 101))
        wait_until(lambda: orders.db.execute("select from waits offset 20").fetchall())
        orders.pay("arriving", *range(50, 202))
        worker.kill()
        kafka.kill()

        # As an outbox does that was killed before it could delete the row.
        [expiry] = wait_until(
            lambda: [m for m in orders.messages("commands") if b'"expire"' in m.value()]
        )
        orders.produce("commands", [expiry.value()], key=expiry.key())
        signal_key(orders.sender, "order", "k", "paid", b"2", "me", keep_for=0.01)
        orders.pay("while down", 1, 2)
        orders.start("router", "scheduler", "worker")
        for gate in "taken", "unread":
            orders.open_gate(gate)
        orders.place("early")
        orders.pay("waiting", 1, 2)
        for key in POINTS:
            orders.place(key)
        for key in POINTS[:-1]:
            assert orders.outputs(key, 2) == [[1], [2]], key
        assert orders.outputs("arriving", 2) == [[*range(1, 201)], [201]]
        for key in POINTS:
            orders.kept(key, 0)
        assert [value for _, value in orders.letters(2)] == [1, 2]
