"""Kafka and PostgreSQL in containers, where a Docker engine answers."""

from contextlib import closing, contextmanager

import docker

from keylane.local.kafka import PROPERTIES

# testcontainers starts Kafka through the scripts of Confluent's images.
KAFKA_IMAGE = "confluentinc/cp-kafka:7.9.0"
POSTGRES_IMAGE = "postgres:17"
# Tests count on these: short leases, and topics that appear only when they are created.
AS_EMBEDDED = (
    "auto.create.topics.enable",
    "group.min.session.timeout.ms",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms",
    "transaction.state.log.replication.factor",
    "transaction.state.log.min.isr",
    "transaction.state.log.num.partitions",
)


def docker_answers():
    try:
        with closing(docker.from_env(timeout=3)) as engine:
            return engine.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def container_services():
    """Kafka's address and PostgreSQL's URL."""
    from testcontainers.community.kafka import KafkaContainer
    from testcontainers.community.postgres import PostgresContainer

    kafka = KafkaContainer(KAFKA_IMAGE).with_kraft()
    for name in AS_EMBEDDED:
        kafka.with_env(f"KAFKA_{name.replace('.', '_').upper()}", PROPERTIES[name])
    postgres = PostgresContainer(POSTGRES_IMAGE, driver=None)
    with kafka, postgres.with_command("-c max_connections=300"):
        yield kafka.get_bootstrap_server(), postgres.get_connection_url()
