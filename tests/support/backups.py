"""What operators do to the stores: dumps, copies of volumes, and deleted topics."""

import shutil
import subprocess
from contextlib import contextmanager

import psycopg
from confluent_kafka.admin import NewTopic
from psycopg import sql

from keylane.local.programs import find_postgres
from keylane.streams.topics import topic_config
from support.waiting import wait_until


def _program(name, url):
    with psycopg.connect(url) as db:
        return find_postgres(db.info.server_version // 10000, None) / name


def dump(system, path):
    url = system.services.database
    arguments = "--format=custom", f"--schema=keylane_{system.environment}", f"--file={path}", url
    subprocess.run([_program("pg_dump", url), *arguments], check=True)
    return path


def drop_schema(system):
    with psycopg.connect(system.services.database, autocommit=True) as db:
        schema = sql.Identifier(f"keylane_{system.environment}")
        db.execute(sql.SQL("drop schema if exists {} cascade").format(schema))


def restore(system, path, *, in_place=False):
    """As the manual says. `in_place` leaves no moment at which the tables are missing."""
    url = system.services.database
    if not in_place:
        drop_schema(system)
    options = ["--single-transaction", *(["--clean"] if in_place else [])]
    subprocess.run([_program("pg_restore", url), *options, f"--dbname={url}", path], check=True)


def delete_topics(system, *names):
    """These of Keylane's topics, or all."""
    prefix = f"keylane.{system.environment}."

    def present():
        found = (t for t in system.admin.list_topics(timeout=30).topics if t.startswith(prefix))
        return [topic for topic in found if not names or topic.removeprefix(prefix) in names]

    for deletion in system.admin.delete_topics(present()).values():
        deletion.result()
    wait_until(lambda: not present(), what="the topics to go")


def create_by_hand(system, name):
    topic = NewTopic(system.settings.topic(name), 2, config=topic_config(system.settings, name))
    system.admin.create_topics([topic])[topic.topic].result()


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield server.folder
    finally:
        server.start()


def copy_volume(server, path):
    with stopped(server) as folder:
        subprocess.run(["cp", "--archive", "--sparse=always", folder, path], check=True)
    return path


def restore_volume(server, path):
    with stopped(server) as folder:
        shutil.rmtree(folder)
        subprocess.run(["cp", "--archive", "--sparse=always", path, folder], check=True)
