"""The Kafka and PostgreSQL that tests run on, and a fresh environment on them for each."""

import os
import secrets
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psycopg
from confluent_kafka.admin import AdminClient
from psycopg import sql

from keylane.local.services import embedded_services
from support.containers import container_services, docker_answers


class Services(NamedTuple):
    kafka: str
    database: str


@contextmanager
def provide_services():
    """Those that KEYLANE_TEST_KAFKA and _DATABASE name; else containers; else embedded ones."""
    if "KEYLANE_TEST_KAFKA" in os.environ or "KEYLANE_TEST_DATABASE" in os.environ:
        yield Services(os.environ["KEYLANE_TEST_KAFKA"], os.environ["KEYLANE_TEST_DATABASE"])
        return
    if docker_answers():
        with container_services() as containers:
            yield Services(*containers)
        return
    with (
        TemporaryDirectory(prefix="keylane-test-") as folder,
        embedded_services(Path(folder), kafka_heap="2g") as embedded,
    ):
        yield Services(embedded.kafka, embedded.database)


def fresh_variables(services):
    """The settings of an environment that nothing has used."""
    return {
        "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": services.kafka,
        "KEYLANE_DATABASE_URL": services.database,
        "KEYLANE_ENVIRONMENT": f"t{secrets.token_hex(5)}",
        "KEYLANE_PARTITIONS": "2",
    }


def remove_environment(services, environment):
    """Delete its schema, and every topic with the environment's name in its own."""
    admin = AdminClient({"bootstrap.servers": services.kafka, "log_level": 0})
    if topics := [name for name in admin.list_topics(timeout=30).topics if environment in name]:
        for deletion in admin.delete_topics(topics).values():
            deletion.exception()  # waits; a topic that the test has just deleted is no failure
    with psycopg.connect(services.database, autocommit=True) as connection:
        schema = sql.Identifier(f"keylane_{environment}")
        connection.execute("SET lock_timeout = '30s'")
        connection.execute(sql.SQL("DROP SCHEMA IF EXISTS {} CASCADE").format(schema))
