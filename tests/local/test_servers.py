"""One server at a time: stopping, killing and configuring it."""

import socket

import psycopg
import pytest
from confluent_kafka.admin import NewTopic
from support.waiting import wait_until

from keylane.errors import KeylaneError
from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.postgres import Postgres
from keylane.settings import settings_from
from keylane.streams import clients


def test_postgres_keeps_its_address_and_rows_through_a_kill_and_a_stop(tmp_path):
    with Postgres(tmp_path) as server:
        url = server.url
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 'é' AS text")

        for end in (server.kill, server.stop):
            end()
            with pytest.raises(psycopg.OperationalError):
                psycopg.connect(url)
            server.start()
            with psycopg.connect(url) as connection:
                assert connection.execute("SELECT text FROM kept").fetchall() == [("é",)]


@pytest.mark.outage
def test_kafka_ends_every_transaction_that_a_kill_left_open(tmp_path):
    partitions = [("orders", number) for number in range(40)]
    with Kafka(tmp_path) as broker:
        settings = settings_from({"KEYLANE_KAFKA_BOOTSTRAP_SERVERS": broker.bootstrap}, tmp_path)
        admin = clients.admin(settings)
        admin.create_topics([NewTopic("orders", len(partitions))])["orders"].result()
        clients.end_offsets(admin, partitions)
        writers = [
            clients.producer(settings, transactional_id=name, transaction_timeout_ms=3000)
            for name in "abcd"
        ]
        for writer in writers:
            writer.init_transactions(60)
        for writer in writers:
            writer.begin_transaction()
            writer.produce("orders", b"open", partition=0)
            writer.flush()
        broker.kill()
        broker.start()

        admin = clients.admin(settings)
        records_and_markers = 2 * len(writers)
        wait_until(
            lambda: clients.stable_offsets(admin, partitions)["orders", 0] == records_and_markers
        )


def test_a_server_that_cannot_start_says_why(tmp_path):
    with (
        socket.create_server((LOOPBACK, 0)) as taken,
        pytest.raises(KeylaneError, match=r"(?s)PostgreSQL ended while starting.*already in use"),
    ):
        Postgres(tmp_path, taken.getsockname()[1]).start()


def test_extra_properties_reach_kafka(tmp_path):
    with pytest.raises(KeylaneError, match=r"(?s)Embedded Kafka.*num\.io\.threads"):
        Kafka(tmp_path, properties={"num.io.threads": "many"}).start()


def test_a_preferred_port_is_given_only_while_it_is_free():
    with socket.create_server((LOOPBACK, free_port())) as taken:
        port = taken.getsockname()[1]
        assert free_port(port) != port
    assert free_port(port) == port
