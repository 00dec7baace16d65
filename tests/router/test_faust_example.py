import json
import shutil
import signal
import sys
from pathlib import Path

from confluent_kafka import Producer
from support.nodes import environ
from support.waiting import wait_until

from keylane.local.process import ChildProcess

EXAMPLE = Path(__file__).parents[2] / "examples" / "faust_app"


def write_an_aborted_result(system):
    producer = Producer(
        {"bootstrap.servers": system.services.kafka, "transactional.id": system.environment}
    )
    producer.init_transactions(30)
    producer.begin_transaction()
    topic = system.settings.topic("results")
    for partition in system.admin.list_topics(topic, timeout=30).topics[topic].partitions:
        record = json.dumps({"status": "aborted", "output": None})
        producer.produce(topic, record, partition=partition)
    producer.flush(30)
    producer.abort_transaction(30)


def test_a_faust_app_produces_events_and_reads_committed_results(system):
    shutil.copytree(EXAMPLE, system.directory, dirs_exist_ok=True)
    for name in ("shop.py", "connectors/orders.yaml"):  # a topic of this test's own
        path = system.directory / name
        path.write_text(path.read_text().replace("faust-orders", f"orders-{system.environment}"))
    system.start()
    write_an_aborted_result(system)

    log = system.folder / "faust.log"
    with log.open("wb") as output:
        app = ChildProcess(
            [sys.executable, "shop.py", "worker"],
            cwd=system.directory,
            env=environ(system.env),
            stdout=output,
            stderr=output,
        )
    try:
        expected = [f"completed {{'order_id': 'order-{n}', 'cents': {250 * n}}}" for n in (1, 2, 3)]
        wait_until(lambda: all(line in log.read_text() for line in expected), "three results")
    finally:
        app.end(signal.SIGKILL)
        print(log.read_text())
    assert "aborted" not in log.read_text()
    assert len(system.results(3)) == 3
