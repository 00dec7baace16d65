"""A broker of this file's own, set up like a company's: passwords, ACLs, ordinary timeouts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)
from streams.counting import assert_counted_once, counting_stage, running, send
from support.services import Services
from support.system import System
from support.waiting import wait_until

from keylane.errors import KeylaneError, Unreachable
from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.settings import settings_from
from keylane.streams import topics

LOGIN = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_ana="right";'


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    broker = Kafka(
        tmp_path_factory.mktemp("kafka"),
        properties={
            "group.min.session.timeout.ms": "6000",
            "message.max.bytes": "3000000",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT"
            ),
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": LOGIN,
        },
    )
    broker.guarded = f"{LOOPBACK}:{free_port()}"
    broker.properties["listeners"] += f",SASL_PLAINTEXT://{broker.guarded}"
    with broker:
        yield broker


@pytest.fixture
def system(broker, services, tmp_path):
    with System(Services(broker.bootstrap, services.database), tmp_path) as system:
        yield system


@pytest.mark.outage
def test_a_killed_broker_is_waited_out_and_a_wrong_password_is_named(broker, system):
    def refusal(kind, **variables):
        settings = settings_from(system.env | variables, system.directory)
        with pytest.raises(KeylaneError) as failure:
            topics.ensure_topics(settings)
        assert type(failure.value) is kind
        return str(failure.value)

    stage = counting_stage(system.settings)
    with ThreadPoolExecutor() as pool, running(stage) as outcome:
        nobody = f"{LOOPBACK}:{free_port()}"
        absent = pool.submit(refusal, Unreachable, KEYLANE_KAFKA_BOOTSTRAP_SERVERS=nobody)
        wrong = pool.submit(
            refusal,
            KeylaneError,
            KEYLANE_KAFKA_BOOTSTRAP_SERVERS=broker.guarded,
            KEYLANE_KAFKA_SECURITY_PROTOCOL="sasl_plaintext",
            KEYLANE_KAFKA_SASL_MECHANISM="PLAIN",
            KEYLANE_KAFKA_SASL_USERNAME="ana",
            KEYLANE_KAFKA_SASL_PASSWORD="wrong",
        )
        wait_until(lambda: stage.ready)
        assert "Invalid username or password" in wrong.result()

        send(system, range(30_000))
        broker.kill()
        wait_until(lambda: not stage.ready)
        broker.start()
        wait_until(lambda: stage.ready or (outcome.done() and outcome.result()))
        send(system, range(30_000, 30_100))
        assert_counted_once(system.results(30_100), 30_100)
        assert not outcome.done()
        assert nobody in absent.result()
        assert "Connection refused" in absent.result()


def test_topics_made_beforehand_need_no_right_to_create_or_alter(system):
    assert topics.ensure_topics(system.settings) == 2
    ours = ResourceType.TOPIC, f"keylane.{system.environment}", ResourcePatternType.PREFIXED
    cluster = ResourceType.BROKER, "kafka-cluster", ResourcePatternType.LITERAL
    for resource, operation, permission in [
        (cluster, AclOperation.ALL, AclPermissionType.ALLOW),
        (ours, AclOperation.ALL, AclPermissionType.ALLOW),
        (cluster, AclOperation.CREATE, AclPermissionType.DENY),
        (ours, AclOperation.CREATE, AclPermissionType.DENY),
        (ours, AclOperation.ALTER_CONFIGS, AclPermissionType.DENY),
    ]:
        binding = AclBinding(*resource, "User:*", "*", operation, permission)
        system.admin.create_acls([binding])[binding].result()

    assert topics.ensure_topics(system.settings) == 2
    assert topics.event_limit(system.settings) == 3_000_000
    another = system.settings.model_copy(update={"environment": f"{system.environment}-b"})
    with pytest.raises(KeylaneError, match=r"refuses to create the topic .*docs/topics\.md"):
        topics.ensure_topics(another)
