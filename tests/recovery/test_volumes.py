"""Stores put back from copies of their volumes, which leave no mark of having been restored."""

import pytest
from recovery.bank import KINDS, Bank, last_line, names
from support.backups import copy_volume, restore_volume
from support.services import Services
from support.waiting import wait_until

from keylane.identity.database import read_identity
from keylane.local.services import embedded_services
from keylane.store.database import connect

pytestmark = pytest.mark.outage


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with embedded_services(tmp_path_factory.mktemp("services")) as services:
        yield services


@pytest.fixture
def bank(own, tmp_path):
    with Bank(Services(own.kafka, own.database), tmp_path) as bank:
        yield bank


def test_both_restored_repeat_no_effect(bank, own, tmp_path):
    """Half of the events had their run at the backup, and half were not yet routed."""
    bank.start().stop()
    node = bank.start("router", "scheduler", "api")
    for kind in KINDS:
        bank.order(kind, f"{kind}-queued")
    bank.runs("queued", len(KINDS))
    node.stop()
    for kind in KINDS:
        bank.order(kind, f"{kind}-unread")
    copies = [copy_volume(server, tmp_path / server.name) for server in own.servers]
    node = bank.start()
    bank.ended(2 * len(KINDS))
    node.stop()
    made = bank.effects()

    for server, copy in zip(own.servers, copies, strict=True):
        restore_volume(server, copy)
    del bank._producer  # its sequence numbers are ahead of the broker's
    never_made = [name for kind in KINDS[:-1] for name in bank.order(kind, f"{kind}-new")]
    assert bank.recover()["restored"]
    bank.start()
    doubts = bank.doubts(9)
    # `book` finds its effects by name. `post` looks by an id that the forgotten call did not have.
    assert {name.partition("-")[0] for name in doubts} == {"pay", "put", "post"}
    bank.settle(doubts)
    after = [name for kind in KINDS[:-1] for name in bank.order(kind, f"{kind}-after")]
    bank.ended(18)
    assert sorted(bank.effects()) == sorted(made + never_made + after)
    bank.judged({"unverified": 18})


def test_an_older_postgresql_under_a_running_worker_makes_no_call(bank, own, tmp_path):
    node = bank.start("router", "scheduler", "api")
    backlog = bank.order("pay", *names("a", 50))
    bank.runs("queued", 50)
    copy = copy_volume(own.postgres, tmp_path / "copy")
    worker = bank.start("worker")
    bank.ended(50)
    node.stop()
    with connect(bank.settings) as db:
        wait_until(lambda: not read_identity(db).written, what="a beat after the last run")
    restore_volume(own.postgres, copy)
    assert worker.wait() == 1
    assert "PostgreSQL is older than Kafka's topics" in last_line(worker)
    assert sorted(bank.effects()) == backlog
    assert bank.recover()["runs_ended"] == 50


def test_an_older_kafka_runs_no_event_again_and_gets_its_results_back(bank, own, tmp_path):
    bank.start().stop()
    node = bank.start("router", "scheduler", "health")
    done = bank.order("pay", *names("a", 10))
    wait_until(lambda: len(bank.stored("verdicts")) == 10, what="the scheduler")
    node.stop()
    done += bank.order("pay", *names("b", 10))
    copy = copy_volume(own.broker, tmp_path / "copy")
    node = bank.start()
    done += bank.order("pay", *names("c", 10))
    results = bank.ended(30)
    node.stop()

    restore_volume(own.broker, copy)
    del bank._producer
    new = bank.order("book", *names("d", 30))  # at the offsets that others had
    node = bank.start("router", "scheduler")
    wait_until(lambda: "d029" in str(bank.stored("dispatch")), what="the scheduler")
    assert "Kafka's topics are older than PostgreSQL" in bank.refusal("worker")
    node.stop()

    assert bank.recover()["results_written"] == 30
    bank.start()
    bank.order("pay", "c000")
    again = bank.ended(60)
    assert sorted(bank.effects()) == done + new
    assert all(result in again for result in results)
    bank.judged({"unverified": 60, "cancelled": 10})
