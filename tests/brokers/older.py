"""Earlier releases of Apache Kafka, from their pinned jars, with the embedded broker's settings."""

import os
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

from keylane.local.files import cache_folder
from keylane.local.jars import Jar, fetch
from keylane.local.kafka import JAVA_OPTIONS, Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import Server
from keylane.local.programs import find_java

KRAFT_ONLY = ("process.", "node.", "controller.", "broker.session.", "broker.heartbeat.")


def jars_of(release):
    pins = Path(__file__).with_name(f"kafka-{release}.txt").read_text()
    return fetch([Jar(*line.split()) for line in pins.splitlines()], cache_folder() / "jars")


def java(jars, *arguments):
    classes = os.pathsep.join(map(str, jars))
    return [find_java(), *JAVA_OPTIONS, "-Xmx1g", "-cp", classes, *arguments]


class Kafka39(Kafka):
    def _jars(self):
        return jars_of("3.9")


class ZooKeeper(Server):
    name = "ZooKeeper"
    stop_signal = orphan_signal = signal.SIGKILL

    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()

    def _launch(self):
        config = f"dataDir=data\nclientPortAddress={LOOPBACK}\nclientPort={self.port}\n"
        (self.folder / "zoo.cfg").write_text(config)
        options = "-Dzookeeper.admin.enableServer=false", "-Dzookeeper.jmx.log4j.disable=true"
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        self._spawn(java(jars_of("2.8"), *options, main, "zoo.cfg"), cwd=self.folder)

    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


class Kafka28(Kafka):
    def __init__(self, folder, zookeeper, properties):
        super().__init__(folder)
        self.properties = {
            **{key: v for key, v in self.properties.items() if not key.startswith(KRAFT_ONLY)},
            "broker.id": "1",
            "listeners": f"PLAINTEXT://{self.bootstrap}",
            "zookeeper.connect": f"{LOOPBACK}:{zookeeper.port}",
            **properties,
        }

    def _launch(self):
        config = self._write("server.properties", self.properties)
        telling = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaServer=info"
        self._spawn(java(jars_of("2.8"), telling, "kafka.Kafka", config), cwd=self.folder)

    def stop(self):
        self._end(self.stop_signal)

    def _is_ready(self):
        return b"[KafkaServer id=1] started" in self.log.read_bytes()


@contextmanager
def kafka_28(folder, properties=None):
    with (
        ZooKeeper(folder / "zookeeper") as zookeeper,
        Kafka28(folder / "kafka", zookeeper, properties or {}) as broker,
    ):
        yield broker


RELEASES = {"2.8": kafka_28, "3.9": Kafka39}
