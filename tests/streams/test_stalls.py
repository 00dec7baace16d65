"""A service that is connected, but gets nothing done, is not ready."""

import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from streams.counting import running
from support.delivery import SIZE, configure, project
from support.receipts import ago, receipt
from support.waiting import wait_until

from keylane.health.aggregator import Aggregator, aggregator_service
from keylane.lanes.scheduler import scheduler_service
from keylane.project.loader import load_project
from keylane.router.service import router_services
from keylane.store.database import connect
from keylane.store.migrate import migrate
from keylane.streams import clients, stalls
from keylane.streams.topics import ensure_topics
from keylane.transfer.intake import Intake
from keylane.transfer.outbox import Relay
from keylane.transfer.verdicts import Projector

pytestmark = pytest.mark.outage

PATIENCE = 2


@pytest.fixture
def start(system, monkeypatch):
    monkeypatch.setattr(stalls, "patience", lambda _: PATIENCE)
    system.env["KEYLANE_PARTITIONS"] = "1"
    ensure_topics(system.settings)
    migrate(system.settings)
    with ExitStack() as stack:

        def start(make):
            service = make(system.settings)
            outcome = stack.enter_context(running(service))
            stack.callback(lambda: outcome.done() and outcome.result())
            wait_until(lambda: service.ready)
            return service

        yield start


def stays(service, ready, seconds=2 * PATIENCE):
    wait_until(lambda: service.ready == ready, what=f"ready to be {ready}", timeout=20)
    until = time.monotonic() + seconds

    def over():
        assert service.ready == ready
        return time.monotonic() > until

    wait_until(over)


@contextmanager
def refusing(system, name):
    """The topic takes no record, but still the marker that ends a transaction."""
    topic = system.settings.topic(name)
    former = configure(system, topic, SIZE, 100)
    yield
    configure(system, topic, SIZE, former)


@contextmanager
def open_transaction(system, topic):
    producer = clients.producer(
        system.settings, transactional_id=f"{topic}.open", transaction_timeout_ms=120_000
    )
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(topic, b"{}", b"key", partition=0)
    assert producer.flush(30) == 0
    try:
        yield
    finally:
        producer.abort_transaction(30)


def report(system, **fields):
    system.produce("health", [receipt("status", ago(0), status="running", **fields)])


def router(system, **topics):
    """Makes the router's last loop."""
    system.write(project("queue"))
    for mode, topic in topics.items():
        config = f"config: {{topic: {topic}}}, agents: [queue]"
        system.write({f"connectors/{mode}.yaml": f"{{type: kafka, mode: {mode}, {config}}}"})
    return lambda settings: router_services(settings, load_project(system.directory))[-1]


@pytest.mark.parametrize("topic", ["verdicts", "evidence"])
def test_the_aggregator_cannot_write(system, start, topic):
    aggregator = start(aggregator_service)
    with refusing(system, topic):
        report(system)
        stays(aggregator, False)
    system.read("verdicts", 1)
    stays(aggregator, True)


def test_the_aggregator_cannot_write_what_a_timer_has_decided(system, start):
    aggregator = start(aggregator_service)
    report(system, stuck_after=4)
    system.read("verdicts", 1)
    with refusing(system, "verdicts"):
        stays(aggregator, False)
    wait_until(lambda: aggregator.ready)


def test_the_aggregators_thread_hangs(system, start, monkeypatch):
    aggregator, released = start(aggregator_service), threading.Event()
    monkeypatch.setattr(Aggregator, "handle", lambda *_: released.wait(30))
    report(system)
    stays(aggregator, False, 1)
    released.set()
    wait_until(lambda: aggregator.ready)


@pytest.mark.parametrize(
    ("make", "topic"),
    [
        (aggregator_service, "health"),
        (scheduler_service, "commands"),
        (Intake, "dispatch"),
        (Projector, "verdicts"),
    ],
)
def test_a_transaction_hangs_on_the_input(system, start, make, topic):
    service = start(make)
    with open_transaction(system, system.settings.topic(topic)):
        stays(service, False, 1)
    stays(service, True)


def test_the_router_waits_out_a_producers_long_transaction_but_not_a_refusal(system, start):
    source = system.topic("source", partitions=1)
    inbound = start(router(system, inbound=source))
    with open_transaction(system, source):
        stays(inbound, True, 4 * PATIENCE)
    with refusing(system, "commands"):
        system.produce(source, [{"k": 1}])
        stays(inbound, False)
    wait_until(lambda: inbound.ready)


def test_an_outbound_topic_is_missing(system, start):
    outbound = start(router(system, outbound=f"out-{system.environment}"))
    system.produce("results", [{"run_id": "r", "agent_name": "queue", "status": "completed"}])
    stays(outbound, False)
    system.read(system.topic("out"), 1)
    wait_until(lambda: outbound.ready)


def test_a_copier_waits_for_a_lock_that_is_never_given_up(system, start):
    relay = start(Relay)
    with connect(system.settings) as db, db.transaction():
        db.execute("set local idle_in_transaction_session_timeout = 0")
        db.execute("lock table outbox")
        stays(relay, False, 1)
    wait_until(lambda: relay.ready)
