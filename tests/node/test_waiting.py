"""A node that starts while a service is away."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from chaos.proxy import Proxy
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from support.waiting import wait_until

from keylane.errors import Unreachable
from keylane.local.ports import LOOPBACK, free_port
from keylane.node import Node
from keylane.service import Role


def await_waiting(node, cause):
    wait_until(lambda: cause in node.log or not node.running, f"the node to log {cause!r}")
    assert node.get("/healthz") == (200, "ok\n")
    assert node.get("/readyz") == (503, "not ready: starting\n")
    status, said = node.get("/api/v1/runs")
    assert (status, "starting" in said) == (503, True)


def test_a_node_waits_for_kafka_and_postgresql_and_obeys_a_signal_meanwhile(system):
    database = conninfo_to_dict(system.services.database)
    kafka = Proxy(int(system.services.kafka.rpartition(":")[2]))
    postgres = Proxy(int(database["port"]))
    env = {
        "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": f"{LOOPBACK}:{kafka.port}",
        "KEYLANE_DATABASE_URL": make_conninfo(
            **database | {"host": LOOPBACK, "port": postgres.port}
        ),
    }
    node, stopped = (system.start("api", env=env, wait=False) for _ in range(2))

    with ExitStack() as back:
        await_waiting(stopped, "Cannot reach Kafka")
        assert stopped.stop() == 0
        await_waiting(node, "Connection refused")
        back.enter_context(kafka)
        await_waiting(node, "PostgreSQL is not available")
        back.enter_context(postgres)
        node.wait_ready()
        assert node.stop() == 0
    assert "Traceback" not in node.log + stopped.log


def test_a_program_can_stop_a_node_that_is_waiting(settings):
    port = free_port()
    node = Node(settings.model_copy(update={"http_address": f"{LOOPBACK}:{port}"}), [Role.HEALTH])
    attempts = []

    def away():
        attempts.append(1)
        raise Unreachable("away")

    node._prepare_stores = away
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(node.start)
        wait_until(lambda: len(attempts) > 1 or starting.done(), "a second attempt")
        assert not starting.done()
        node.stop()
        with pytest.raises(Unreachable, match="away"):
            starting.result(30)
    socket.create_server((LOOPBACK, port)).close()  # the port is free again
