"""Keylane on a broker that takes only tokens, with the settings of docs/kafka-tokens.md."""

import json
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from confluent_kafka import TopicPartition
from security.tokens.broker import AWS, TokenBroker
from security.tokens.issuer import AUDIENCE, Issuer
from support.services import Services
from support.system import System
from support.waiting import wait_until

from keylane.errors import KeylaneError, Unreachable
from keylane.receipts import Receipts
from keylane.settings import settings_from
from keylane.streams import clients
from keylane.streams.topics import ensure_topics
from keylane.streams.transactions import transactional_producer

OAUTH = "KEYLANE_KAFKA_SASL_OAUTHBEARER_"
SHORT_LIFE = 8
PROJECT = {
    "agents/echo.yaml": "{name: echo, description: d, type: tool, tool_name: echo.say}",
    # A tool reports with a client of its own, from the worker's child process.
    "tools/echo.py": """
        from keylane.receipts import Receipts

        def say(payload):
            if payload.get("report"):
                with Receipts() as receipts:
                    receipts.run("outside", "one").completed()
            return payload["n"]
    """,
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Issuer() as issuer:
        broker = TokenBroker(tmp_path_factory.mktemp("tokens"), issuer)
        try:
            broker.launch()
            broker.wait_ready()
            yield broker, issuer
        finally:
            broker.kill()


@pytest.fixture
def broker(servers):
    return servers[0]


@pytest.fixture
def issuer(servers):
    issuer = servers[1]
    issuer.life, issuer.answer, issuer.audience = 600, None, AUDIENCE
    issuer.issued.clear()
    return issuer


@pytest.fixture
def system(broker, services, tmp_path):
    with System(Services(broker.bootstrap, services.database), tmp_path) as system:
        yield system


def write_project(system):
    orders, invoices = system.topic("orders"), system.topic("invoices")
    connectors = {
        "connectors/in.yaml": f"""{{type: kafka, mode: inbound, agents: [echo],
            config: {{topic: {orders}, auto_offset_reset: earliest}}}}""",
        "connectors/out.yaml": f"""{{type: kafka, mode: outbound, agents: [echo],
            config: {{topic: {invoices}}}}}""",
    }
    system.write(PROJECT | connectors)
    return orders, invoices


def assert_stops_cleanly(node, secrets):
    assert node.stop() == 0
    assert not [line for line in map(json.loads, node.log.splitlines()) if line["level"] == "error"]
    assert not any(secret in node.log for secret in secrets)


@pytest.mark.parametrize("login", ["oidc", pytest.param("iam", marks=pytest.mark.outage)])
def test_a_node_its_worker_and_a_command_log_in(system, broker, issuer, login):
    orders, invoices = write_project(system)
    system.env |= getattr(broker, login)
    node = system.start()
    system.produce(orders, [{"n": 1, "report": True}])
    assert system.json("send", "echo", '{"n": 2}', "--wait")[0]["output"] == 2
    assert 1 in [result["output"] for result in system.read(invoices, 2)]
    wait_until(lambda: "one" in system.verdicts(), "the verdict on the tool's receipt")
    assert_stops_cleanly(node, [issuer.secret, AWS["AWS_SECRET_ACCESS_KEY"], *issuer.issued])
    assert "Kafka reports a problem" not in node.log
    assert len(issuer.issued) == (3 if login == "oidc" else 0)  # one a process


# Holds a process for 7 s after Python has ended. A client that is left asks for a token within 5.
SLOW_EXIT = """
import ctypes, sys
if "run" in sys.orig_argv:
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(7), None)
"""


@pytest.mark.outage
def test_no_client_asks_for_a_token_once_python_has_ended(system, broker, issuer, tmp_path):
    write_project(system)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SLOW_EXIT)
    system.env |= broker.oidc
    assert system.start(env={"PYTHONPATH": str(site)}).stop() == 0


def test_each_kind_of_client_logs_in_with_the_signers_token(system, broker):
    system.env |= broker.iam
    with closing(Clients(system)) as each:
        each.use()


@pytest.mark.parametrize(
    ("login", "change", "said"),
    [
        ("oidc", {f"{OAUTH}CLIENT_SECRET": "wrong-1234"}, f"invalid_client.*{OAUTH}CLIENT_SECRET"),
        ("oidc", {f"{OAUTH}AUDIENCE": "billing"}, 'refuses the token.*audience is "billing"'),
        ("iam", {"KEYLANE_KAFKA_AWS_REGION": "us-east-2"}, "Access denied.*signed for us-east-2"),
    ],
)
def test_a_refusal_is_named_by_the_first_client_and_by_receipts(broker, login, change, said):
    settings = settings_from(getattr(broker, login) | change, Path())
    with pytest.raises(KeylaneError, match=said) as refusal:
        clients.admin(settings)
    assert not isinstance(refusal.value, Unreachable)  # which a starting node would wait out
    receipts = Receipts(settings)
    receipts.run("outside", "one").completed()
    with pytest.raises(Unreachable, match=said):
        receipts.close(0.1)


def test_a_command_names_a_wrong_audience_in_one_line(system, broker, issuer):
    system.env |= broker.oidc | {f"{OAUTH}AUDIENCE": "billing"}
    done = system.cli("dead-letters", "list")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert 'audience is "billing"' in line
    assert not any(part in line for part in issuer.issued[0].split("."))


class Clients:
    """One of each kind. None is polled between two uses."""

    def __init__(self, system):
        settings, self.errors = system.settings, []
        ensure_topics(settings)
        self.topic, heard = system.topic("notes", 1), {"error_cb": self.errors.append}
        self.admin = clients.admin(settings, **heard)
        self.producer = clients.producer(settings, **heard)
        self.transactional = transactional_producer(settings, settings.topic("test"), 30, **heard)
        self.consumer = clients.consumer(settings, settings.topic("test"), **heard)
        self.consumer.assign([TopicPartition(self.topic, 0, 0)])
        self.receipts = Receipts(settings)

    def use(self):
        clients.write(self.producer, (self.topic, 0), {b"key": b"plain"})
        self.transactional.begin_transaction()
        self.transactional.produce(self.topic, b"transacted")
        self.transactional.commit_transaction(30)
        assert [m.value() for m in self.consumer.consume(2, 30)] == [b"plain", b"transacted"]
        assert clients.end_offsets(self.admin, [(self.topic, 0)])[self.topic, 0] >= 2
        self.receipts.run("outside", "one").heartbeat()
        self.receipts.flush(30)
        for client in (self.admin, self.producer, self.transactional):
            client.poll(0)
        assert self.errors == []  # so no connection was refused, or closed by the broker

    def close(self):
        self.consumer.close()
        self.receipts.close()


def outlive(seconds):
    end = time.time() + seconds
    wait_until(lambda: time.time() > end, "the tokens so far to expire")


@pytest.mark.outage
@pytest.mark.parametrize("login", ["oidc", "iam"])
def test_idle_clients_log_in_again_with_new_tokens(system, broker, issuer, monkeypatch, login):
    issuer.life = SHORT_LIFE
    monkeypatch.setattr(MSKAuthTokenProvider, "DEFAULT_TOKEN_EXPIRY_SECONDS", SHORT_LIFE)
    system.env |= getattr(broker, login)
    with closing(Clients(system)) as each:
        each.use()
        outlive(2 * SHORT_LIFE)
        each.use()


@pytest.mark.outage
def test_a_node_outlives_its_tokens_and_waits_out_its_issuer(system, broker, issuer):
    issuer.life = SHORT_LIFE
    orders, invoices = write_project(system)
    system.env |= broker.oidc
    away = f"Cannot reach the issuer of Kafka's tokens at {issuer.url}/token"

    issuer.stop()
    try:
        node = system.start(wait=False)
        wait_until(lambda: away in node.log, "the node to name its issuer")
        assert away in system.cli("send", "echo", '{"n": 0}').stderr
        receipts = Receipts(system.settings)
        receipts.run("outside", "early").completed()
    finally:
        issuer.start()
    node.wait_ready()
    receipts.close(60)
    outlive(2 * SHORT_LIFE)
    system.produce(orders, [{"n": 1}])
    system.read(invoices, 1)
    assert "Kafka reports a problem" not in node.log

    issuer.stop()
    try:
        outlive(SHORT_LIFE)
        system.produce(orders, [{"n": 2}])
        said = "The stores cannot be compared now"
        wait_until(lambda: any(said in each and away in each for each in node.log.splitlines()))
        assert "The token for Kafka cannot be renewed" in node.log
        assert len(system.read(invoices)) == 1
    finally:
        issuer.start()
    system.produce(orders, [{"n": 3, "report": True}])
    assert sorted(each["output"] for each in system.read(invoices, 3, timeout=120)) == [1, 2, 3]
    wait_until(lambda: {"early", "one"} <= system.verdicts().keys(), "the receipts' verdicts")
    assert_stops_cleanly(node, [issuer.secret, *issuer.issued])


@pytest.mark.outage
def test_a_node_replaces_a_token_that_kafka_refuses_and_says_so_meanwhile(system, broker, issuer):
    issuer.life = SHORT_LIFE
    orders, invoices = write_project(system)
    system.env |= broker.oidc
    node = system.start()

    issuer.life, issuer.audience = 3600, "billing"
    wait_until(lambda: 'audience is \\"billing' in node.log, "the log to give the audience")
    wait_until(lambda: "refuses the token" in node.get("/", system.token)[1], "the overview", 90)
    headers = {"Authorization": f"Bearer {system.token}"}
    url = f"{node.url}/api/v1/agents/echo/events"
    assert httpx.post(url, json={}, headers=headers, timeout=60, trust_env=False).status_code == 503

    issuer.audience = AUDIENCE
    system.produce(orders, [{"n": 1}])
    system.read(invoices, 1, timeout=120)
    wait_until(lambda: "No run needs a person" in node.get("/", system.token)[1], "the overview")
