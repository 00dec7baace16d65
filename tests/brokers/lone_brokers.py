"""The two brokers that are their own controller, Compose's and the embedded one, under faults.

Compose's has the file's settings and start command, but no container. The jars are the image's
release, and so is the class that turns variables into settings. Only addresses and folders differ.
"""

import os
import re
import shlex
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from brokers.older import java
from confluent_kafka import KafkaException
from confluent_kafka.admin import NewTopic
from support.waiting import wait_until

from keylane.local.jars import kafka_jars
from keylane.local.kafka import JAVA_OPTIONS, STARTED, Kafka, new_cluster_id
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import Server
from keylane.settings import settings_from
from keylane.streams import clients

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["kafka"]
IMAGES_COMMAND = "/etc/kafka/docker/run"
PARTITIONS = [("orders", number) for number in range(6)]
WRITERS = 24
KILLS = 3
FREEZE_SECONDS = 20  # longer than a controller waits for a broker's heartbeat by default
LOG_ELECTIONS = "-Dorg.slf4j.simpleLogger.log.kafka.coordinator.transaction=info"


class ComposeKafka(Server):
    name = "Kafka"
    stop_signal, orphan_signal = signal.SIGTERM, signal.SIGKILL

    def __init__(self, folder):
        super().__init__(folder)
        self.folder.mkdir()
        addresses = {port: f"{LOOPBACK}:{free_port()}" for port in ("19092", "9092", "9093")}
        self.bootstrap = addresses["9092"]
        self._env = {
            name: re.sub(r"[\w.]*:(19092|909[23])", lambda at: addresses[at[1]], str(value))
            for name, value in SERVICE["environment"].items()
        }
        self._env |= {
            "KAFKA_LOG_DIRS": str(self.folder / "data"),
            "CLUSTER_ID": new_cluster_id(),
            "PATH": os.environ["PATH"],
        }
        paths = {IMAGES_COMMAND: self._images_command()}
        for source, target, *_ in (volume.split(":") for volume in SERVICE["volumes"]):
            paths[target] = DEPLOY / source
        self._command = [paths.get(word, word) for word in SERVICE.get("command", [IMAGES_COMMAND])]

    def _images_command(self):
        assert f"kafka_2.13-{SERVICE['image'].rpartition(':')[2]}.jar" in str(kafka_jars())
        for name in ("defaults", "mounted", "final"):
            (self.folder / name).mkdir()
        for name in ("log4j2.yaml", "tools-log4j2.yaml"):
            (self.folder / "defaults" / name).touch()
        kafka = shlex.join(map(str, java(kafka_jars(), LOG_ELECTIONS)))
        script = self.folder / "run"
        script.write_text(
            "#!/bin/sh\n"
            f"{kafka} kafka.docker.KafkaDockerWrapper setup -D defaults -M mounted -F final "
            "2>setup.log || grep 'already formatted' setup.log || { cat setup.log; exit 1; }\n"
            f"exec {kafka} kafka.Kafka final/server.properties\n"
        )
        script.chmod(0o755)
        return script

    def _launch(self):
        self._spawn(self._command, cwd=self.folder, env=self._env)

    def _is_ready(self):
        # The controller, while it runs alone, also says that it has started.
        return STARTED in self.log.read_bytes().partition(b"[TransactionCoordinator")[2]


@pytest.fixture(params=[ComposeKafka, Kafka], ids=["compose", "embedded"])
def broker(request, tmp_path, monkeypatch):
    monkeypatch.setattr("keylane.local.kafka.JAVA_OPTIONS", (*JAVA_OPTIONS, LOG_ELECTIONS))
    broker = request.param(tmp_path / "kafka")
    broker.start()
    yield broker
    broker.kill()


def write_until(stop, settings, name, committed):
    """Transactions with one record on every partition, until the broker goes."""
    writer = clients.producer(
        settings, transactional_id=name, transaction_timeout_ms=7500, error_cb=lambda _: None
    )
    writer.init_transactions(60)
    while not stop.is_set():
        value = os.urandom(8)
        writer.begin_transaction()
        for topic, number in PARTITIONS:
            writer.produce(topic, value, partition=number)
        while not stop.is_set():
            try:
                writer.commit_transaction(1)
                committed.append(value)
                break
            except KafkaException as failure:
                if not failure.args[0].retriable():
                    return
    writer.purge(blocking=False)


def freeze(broker):
    os.kill(broker.pid, signal.SIGSTOP)
    time.sleep(FREEZE_SECONDS)
    os.kill(broker.pid, signal.SIGCONT)


def test_no_kill_stop_or_freeze_leaves_a_transaction_hanging(broker, tmp_path):
    settings = settings_from({"KEYLANE_KAFKA_BOOTSTRAP_SERVERS": broker.bootstrap}, tmp_path)
    admin = clients.admin(settings)
    admin.create_topics([NewTopic("orders", len(PARTITIONS))])["orders"].result()
    clients.end_offsets(admin, PARTITIONS)
    committed = []

    def all_have_ended():
        return clients.stable_offsets(admin, PARTITIONS) == clients.end_offsets(admin, PARTITIONS)

    for turn, fault in enumerate([*[broker.kill] * KILLS, broker.stop, lambda: freeze(broker)]):
        stop, enough = threading.Event(), len(committed) + 2 * WRITERS
        with ThreadPoolExecutor(WRITERS) as pool:
            for number in range(WRITERS):
                pool.submit(write_until, stop, settings, f"{turn}-{number}", committed)
            try:
                wait_until(lambda enough=enough: len(committed) > enough, "commits")
                fault()
            finally:
                stop.set()
        if not broker.running:
            broker.start()
        admin = clients.admin(settings)
        wait_until(all_have_ended, f"the transactions of turn {turn} to end")

        copies = Counter(message.value() for message in clients.read_to_end(settings, "orders"))
        assert set(copies.values()) == {len(PARTITIONS)}
        assert copies.keys() >= set(committed)
        # The hang is a race. Its cause, a broker that loses its partitions for a moment, is none.
        elected = re.findall(
            r"Elected as the txn coordinator for \w+ (\d+)", broker.log.read_text()
        )
        assert set(Counter(elected).values()) == {1}, f"turn {turn}"
