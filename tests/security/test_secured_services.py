"""Keylane on a Kafka and a PostgreSQL that are set up as docs/security.md says, and no looser."""

import json
import re
import secrets
import shlex
import shutil
from pathlib import Path

import psycopg
import pytest
import trustme
from confluent_kafka import admin as kafka
from cryptography.hazmat.primitives import serialization
from support.services import Services
from support.system import System
from support.waiting import wait_until

from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.postgres import Postgres
from keylane.streams.topics import REQUIRED

MANUAL = Path(__file__).parents[2].joinpath("docs/security.md").read_text()
PASSWORDS = {name: f"{name}-{secrets.token_hex(8)}" for name in ("kafka", "postgres", "wrong")}
LARGE = ("events", "commands", "dispatch", "results", "dead-letters", "lanes", "evidence")
RESOURCES = {
    "--topic": kafka.ResourceType.TOPIC,
    "--group": kafka.ResourceType.GROUP,
    "--transactional-id": kafka.ResourceType.TRANSACTIONAL_ID,
}


def documented_acls(environment):
    for line in re.findall(r"^allow (.*)", MANUAL.replace("\\\n", ""), re.MULTILINE):
        kind, name, *options = shlex.split(line.replace("production", environment))
        prefixed = "prefixed" in options
        for operation in re.findall(r"--operation (\w+)", line):
            yield kafka.AclBinding(
                RESOURCES[kind],
                name if prefixed else f"{name}-{environment}",
                kafka.ResourcePatternType["PREFIXED" if prefixed else "LITERAL"],
                "User:keylane",
                "*",
                kafka.AclOperation[re.sub(r"\B(?=[A-Z])", "_", operation).upper()],
                kafka.AclPermissionType.ALLOW,
            )


def secured_kafka(folder, certificate, secure_port):
    """The test administers it over a second listener, whose anonymous user may do anything."""
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
    module = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,TLS:SASL_SSL",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.tls.scram-sha-512.sasl.jaas.config": module,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(folder / "broker.pem"),
    }
    broker = Kafka(folder / "kafka", properties=properties)
    broker.properties["listeners"] += f",TLS://{LOOPBACK}:{secure_port}"
    return broker


def secure_postgres(postgres, certificate, environment):
    data = postgres.folder / "server/data"
    certificate.cert_chain_pems[0].write_to_path(data / "server.crt")
    certificate.private_key_pem.write_to_path(data / "server.key")
    (data / "server.key").chmod(0o600)
    shutil.chown(data / "server.key", data.stat().st_uid)
    (data / "server.crt").chmod(0o644)
    (data / "pg_hba.conf").write_text(f"hostssl all all {LOOPBACK}/32 scram-sha-256\n")
    setup = re.search(r"```sql\n(.*?)```", MANUAL, re.DOTALL)[1].replace("production", environment)
    with psycopg.connect(postgres.url, autocommit=True) as db:
        db.execute(re.sub(r"\bkeylane\b", "limited", setup))  # `keylane` is the superuser here
        db.execute(f"alter user limited password '{PASSWORDS['postgres']}'")
        db.execute("alter system set ssl = on")
        db.execute("select pg_reload_conf()")


def prepare_kafka(system):
    scram = kafka.ScramCredentialInfo(kafka.ScramMechanism.SCRAM_SHA_512, 4096)
    user = kafka.UserScramCredentialUpsertion("keylane", scram, PASSWORDS["kafka"].encode())
    size = {"max.message.bytes": 8388608}
    topics = [
        kafka.NewTopic(
            system.settings.topic(name), 2, config=must | (size if name in LARGE else {})
        )
        for name, must in REQUIRED.items()
    ]
    for answers in (
        system.admin.alter_user_scram_credentials([user]),
        system.admin.create_acls(list(documented_acls(system.environment))),
        system.admin.create_topics(topics),
    ):
        for answer in answers.values():
            answer.result()


@pytest.fixture
def secured(tmp_path):
    authority, port = trustme.CA(), free_port()
    certificate = authority.issue_cert(LOOPBACK)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.crt")
    broker = secured_kafka(tmp_path, certificate, port)
    try:
        broker.launch()
        with Postgres(tmp_path / "postgres") as postgres:
            broker.wait_ready()
            with System(Services(broker.bootstrap, postgres.url), tmp_path) as system:
                secure_postgres(postgres, certificate, system.environment)
                prepare_kafka(system)
                system.env |= dict(re.findall(r"^(KEYLANE_KAFKA_\w+)=(\S+)$", MANUAL, re.MULTILINE))
                system.env |= {
                    "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": f"{LOOPBACK}:{port}",
                    "KEYLANE_KAFKA_SASL_PASSWORD": PASSWORDS["kafka"],
                    "KEYLANE_KAFKA_SSL_CA_LOCATION": tmp_path / "ca.crt",
                    "KEYLANE_DATABASE_URL": (
                        f"postgresql://limited:{PASSWORDS['postgres']}@{LOOPBACK}:{postgres.port}"
                        f"/postgres?sslmode=verify-full&sslrootcert={tmp_path / 'ca.crt'}"
                    ),
                }
                yield system
    finally:
        broker.kill()


def test_the_documented_rights_are_enough_and_wrong_credentials_are_explained(secured):
    system = secured
    orders, invoices = system.topic("orders"), system.topic("invoices")
    system.write(
        {
            "agents/echo.yaml": "{name: echo, description: d, type: tool, tool_name: echo.say}",
            "tools/echo.py": "def say(payload): return payload['n']",
            "connectors/in.yaml": f"""{{type: kafka, mode: inbound, agents: [echo],
                config: {{topic: {orders}, auto_offset_reset: earliest}}}}""",
            "connectors/out.yaml": f"""{{type: kafka, mode: outbound, agents: [echo],
                config: {{topic: {invoices}}}}}""",
        }
    )
    url, wrong = system.env["KEYLANE_DATABASE_URL"], PASSWORDS["wrong"]
    mistakes = [
        ("KEYLANE_KAFKA_SASL_PASSWORD", wrong, "invalid credentials"),
        ("KEYLANE_KAFKA_SSL_CA_LOCATION", system.folder / "other.crt", "certificate verify failed"),
        ("KEYLANE_DATABASE_URL", url.replace(PASSWORDS["postgres"], wrong), "password authent"),
        ("KEYLANE_DATABASE_URL", url.replace("ca.crt", "other.crt"), "certificate verify failed"),
        ("KEYLANE_ENVIRONMENT", "another", "refuses to create the topic"),
    ]
    node = system.start()
    refused = [system.start("api", env={name: value}, wait=False) for name, value, _ in mistakes]

    system.produce(orders, [{"n": 1}, b"not JSON"])
    [sent] = system.json("send", "echo", '{"n": 2}', "--wait")
    assert sent["output"] == 2
    assert 1 in [result["output"] for result in system.read(invoices, 2)]
    system.messages("dead-letters", 1)
    assert system.json("dead-letters", "replay", "--all")
    wait_until(lambda: len(system.verdicts()) == 2, "two verdicts")
    assert len(system.json("health")) == 2

    for process, (_, _, cause) in zip(refused, mistakes, strict=True):
        assert process.wait() == 1
        [line] = process.log.splitlines()
        assert cause in line
        assert len(line) < 500
    assert node.stop() == 0
    assert "uthoriz" not in node.log
    assert [
        line for line in map(json.loads, node.log.splitlines()) if line["level"] == "error"
    ] == []
    for password in PASSWORDS.values():
        assert not any(password in each.log for each in system.nodes)


@pytest.mark.outage
def test_emitted_records_wait_for_the_right_to_write_and_need_no_other(secured):
    system = secured
    # The manual's rights let Keylane write to the first, read the second, and not see the third.
    topics = [system.topic(name, 1) for name in ("invoices", "orders", "hidden")]
    code = f"""
        async def flow(run, payload):
            for n in range(3):
                for topic in {topics[::-1]}:
                    await run.emit(topic, n)
    """
    agent = "{name: flow, description: d, type: workflow, workflow: main.flow}"
    system.write({"agents/flow.yaml": agent, "workflows/main.py": code})
    node = system.start()

    assert system.json("send", "flow", "{}", "--wait")[0]["status"] == "completed"
    assert system.read(topics[0], 3) == [0, 1, 2]
    for topic in topics[1:]:
        wait_until(lambda t=topic: re.search(f"{t}.*uthoriz.*takes no emitted", node.log), topic)
    write = kafka.AclOperation.WRITE, kafka.AclPermissionType.ALLOW
    literal = kafka.ResourcePatternType.LITERAL, "User:keylane", "*"
    rights = [kafka.AclBinding(RESOURCES["--topic"], t, *literal, *write) for t in topics[1:]]
    for answer in system.admin.create_acls(rights).values():
        answer.result()
    assert [system.read(topic, 3) for topic in topics] == [[0, 1, 2]] * 3
    assert not system.messages("dead-letters")
