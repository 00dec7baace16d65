"""Kafka Connect with Debezium's PostgreSQL connector and Apicurio's Avro converter, as a child."""

import os
import signal
from pathlib import Path

import httpx

from keylane.local.files import cache_folder
from keylane.local.jars import Jar, fetch
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import Server
from keylane.local.programs import find_java

JAVA_OPTIONS = (
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Xmx1g",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.io.debezium=info",
)
JSON = "org.apache.kafka.connect.json.JsonConverter"


def jars():
    pins = Path(__file__).with_name("jars.txt").read_text()
    return fetch([Jar(*line.split()) for line in pins.splitlines()], cache_folder() / "jars")


def both(settings):
    """The same converter for keys and values."""
    return {
        f"{part}.converter{name}": value
        for part in ("key", "value")
        for name, value in settings.items()
    }


class Connect(Server):
    """A standalone worker. It stores its offsets when it stops, so a kill makes it send again."""

    name = "Kafka Connect"
    stop_signal = signal.SIGTERM
    orphan_signal = signal.SIGKILL

    def __init__(self, folder, kafka):
        super().__init__(folder)
        self.url = f"http://{LOOPBACK}:{free_port()}"
        self.properties = {
            "bootstrap.servers": kafka,
            "listeners": self.url,
            "rest.advertised.host.name": LOOPBACK,
            "plugin.discovery": "service_load",
            "offset.storage.file.filename": "offsets",
            "offset.flush.interval.ms": "3600000",
            **both({"": JSON}),
        }

    def _launch(self):
        lines = (f"{name}={value}\n" for name, value in self.properties.items())
        (self.folder / "worker.properties").write_text("".join(lines))
        classes = os.pathsep.join(map(str, jars()))
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        command = [find_java(), *JAVA_OPTIONS, "-cp", classes, main, "worker.properties"]
        self._spawn(command, cwd=self.folder)

    def _is_ready(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def add(self, name, config):
        """A standalone worker forgets its connectors when it ends, and keeps their offsets."""
        self._ask("PUT", f"/connectors/{name}/config", json=config)

    def remove(self, name):
        """This stores its offsets."""
        self._ask("DELETE", f"/connectors/{name}")

    def _ask(self, method, path, **options):
        answer = httpx.request(method, self.url + path, timeout=120, trust_env=False, **options)
        assert answer.is_success, answer.text
