"""A store is lost while signals are kept or on their way. None is lost, and none taken twice."""

import pytest
from lanes.orders import Orders
from support.backups import delete_topics, dump, restore
from support.waiting import wait_until

from keylane.operations.signals.sending import signal_key

pytestmark = pytest.mark.outage

ROLES = "router", "scheduler", "worker"


@pytest.fixture
def orders(services, tmp_path):
    with Orders(services, tmp_path) as orders:
        yield orders


def recover(orders):
    for node in orders.nodes:
        if node.running:
            node.stop()
    orders.json("recover")
    orders.start(*ROLES)


def test_a_restored_dump_gets_those_that_it_lacks_and_repeats_none(orders, tmp_path):
    node = orders.start(*ROLES)
    orders.place("open", payments=2)
    orders.awaiting("open")
    orders.pay("ended", 1)
    orders.kept("ended", 1)
    backup = dump(orders, tmp_path / "dump")
    signal_key(orders.sender, "order", "expired", "paid", b'{"n": 0}', "me", keep_for=0.01)
    orders.pay("open", 1)
    orders.place("ended")
    orders.pay("kept", 1)
    orders.ends("ended")
    orders.kept("kept", 1)
    orders.letters(1)
    node.stop()
    restore(orders, backup)
    orders.pay("open", 1, 2)
    recover(orders)
    assert orders.outputs("open") == [[1, 2]]
    orders.place("kept")
    assert orders.outputs("kept") == [[1]]
    for key in "ended", "expired", "kept", "open":
        orders.kept(key, 0)
    letters = {value["n"]: reason for reason, value in orders.letters(2)}
    assert "may have taken the signal" in letters[1]
    assert len(orders.letters(2)) == 2


def test_those_that_were_lost_with_their_topics_are_read_again(orders):
    node = orders.start(*ROLES)
    orders.place("k")
    orders.pay("k", 1, 1, 2)
    orders.ends("k")
    orders.kept("k", 1)
    node.stop()
    router = orders.start("router")
    orders.pay("k", 2, 3)
    wait_until(lambda: any(b'"n": 3' in each.value() for each in orders.messages("commands")))
    router.stop()
    delete_topics(orders, "commands", "lanes")
    recover(orders)
    orders.pay("k", 1, 3, 4)
    orders.place("k", payments=3)
    assert orders.outputs("k", 2) == [[1], [2, 3, 4]]
    orders.kept("k", 0)
