"""A broker that reports the zero topic id at times. Only that field of its answers is masked."""

import json
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from confluent_kafka import Uuid
from router.test_connectors import assert_routed, produce, project
from streams.counting import running
from support.waiting import wait_until

from keylane.project.loader import load_project
from keylane.router.service import router_services
from keylane.streams import topics
from keylane.streams.topic_ids import ZERO_ID


@pytest.fixture
def broker(monkeypatch):
    broker = SimpleNamespace(has_ids=False)
    describe = topics.describe

    def masked(answer):
        if broker.has_ids or answer.exception():
            return answer
        without = Future()
        partitions = answer.result().partitions
        without.set_result(SimpleNamespace(topic_id=Uuid(0, 0), partitions=partitions))
        return without

    monkeypatch.setattr(
        topics, "describe", lambda *given: {t: masked(a) for t, a in describe(*given).items()}
    )
    return broker


def test_ids_that_come_and_go_repeat_nothing_and_still_show_a_new_topic(system, broker):
    def router():
        [loop] = router_services(system.settings, load_project(system.directory))
        return loop

    def send(start):
        produce(system, orders, range(start, start + 5))
        assert_routed(system, "ship", range(10, start + 5))

    def stored_id():
        key = f"router/{orders}/0".encode()
        stored = [message for message in system.messages("positions") if message.key() == key]
        return json.loads(stored[-1].value())["topic_id"] if stored else None

    orders = system.topic("orders", partitions=1)
    produce(system, orders, range(10))
    system.write(project({"orders": ("inbound", {"topic": orders}, ["ship"])}))
    with running(loop := router()):
        wait_until(lambda: loop.ready)
        send(10)
        wait_until(lambda: stored_id() == ZERO_ID)
        broker.has_ids = True
        send(15)
        wait_until(lambda: stored_id() != ZERO_ID)
        send(20)
        broker.has_ids = False
        send(25)
    with running(router()):
        send(30)

    broker.has_ids = True
    system.admin.delete_topics([orders])[orders].result()
    system.topic("orders", partitions=1)
    produce(system, orders, range(35, 100))
    with running(router()):
        assert_routed(system, "ship", range(10, 100))
