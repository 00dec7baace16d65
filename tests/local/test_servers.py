"""One server at a time: stopping, killing and configuring it."""

import socket

import psycopg
import pytest

from keylane.errors import KeylaneError
from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.postgres import Postgres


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
