"""A real Apache Kafka broker as a child process."""

import base64
import hashlib
import os
import shutil
import signal
import socket
import struct
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from keylane.errors import KeylaneError
from keylane.local.files import cache_folder, cache_lock, write_private
from keylane.local.jars import kafka_jars
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import Server
from keylane.local.programs import find_java, version_text

PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    # One node has no replica to rely on, so every write is flushed.
    "log.flush.interval.messages": "1",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "2",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "2",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    # A dead process's partitions and open transaction are freed quickly.
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": "1000",
    # A stalled broker keeps its partitions, as no other could take them.
    "broker.session.timeout.ms": "86400000",
    "broker.heartbeat.interval.ms": "1000",
    # An idle controller would write and flush an empty record twice a second.
    "metadata.max.idle.interval.ms": "0",
    "controller.quorum.append.linger.ms": "1",
    # Offsets are written at once: a transaction waits for them.
    "group.coordinator.append.linger.ms": "0",
    # Sized for a small machine.
    "num.network.threads": "2",
    "num.io.threads": "4",
    "background.threads": "2",
    "group.coordinator.threads": "1",
    "log.cleaner.dedupe.buffer.size": str(16 * 2**20),
    # The broker's own topics are compacted a segment at a time, and read in full at a start.
    "offsets.topic.segment.bytes": str(8 * 2**20),
    "transaction.state.log.segment.bytes": str(8 * 2**20),
    "log.index.size.max.bytes": str(2**20),
}

JAVA_OPTIONS = (
    # The optimising compiler would take one of few cores for minutes before it paid off.
    "-XX:TieredStopAtLevel=1",
    # A transaction's code runs too seldom to be compiled for minutes, and costs thrice until then.
    "-XX:CompileThresholdScaling=0.02",
    "-XX:+IgnoreUnrecognizedVMOptions",  # the next one is Linux's
    "-XX:+UseTransparentHugePages",
    "-XX:+UseSerialGC",
    # A small young generation keeps a collection's pause short.
    "-Xms128m",
    "-Xmn32m",
    "-XX:+AlwaysPreTouch",
    "-Xlog:cds*=off",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)

CLEAN_EXIT = 128 + signal.SIGTERM
STARTED = b"Kafka Server started"

# UnregisterBroker, version 0: its key and version, a correlation id, no client id, and the broker.
_REQUEST = struct.Struct(">hhihxix")
_UNREGISTER_BROKER = 64
_ERROR_CODE = struct.Struct(">13xh")  # after the size, the correlation id and the throttle time
_DONE = (0, 102)  # no error, or BROKER_ID_NOT_REGISTERED


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


class Kafka(Server):
    """One broker that is its own controller.

    `properties` go over the defaults. The members of a cluster share a `cluster_id`, name each
    other in `controller.quorum.voters`, and are all launched before any is waited for.
    """

    name = "Kafka"
    stop_signal = signal.SIGTERM
    orphan_signal = signal.SIGKILL

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        properties: Mapping[str, str] | None = None,
        *,
        controller_port: int | None = None,
        cluster_id: str | None = None,
        heap: str = "1g",
    ) -> None:
        super().__init__(folder)
        self.port = port or free_port()
        self.bootstrap = f"{LOOPBACK}:{self.port}"
        self._cluster_id = cluster_id or new_cluster_id()
        self._heap = heap
        self._controller_port = controller_port or free_port()
        self._stopped_cleanly = self.folder / "stopped"
        controller = f"{LOOPBACK}:{self._controller_port}"
        self.properties = {
            **PROPERTIES,
            "listeners": f"PLAINTEXT://{self.bootstrap},CONTROLLER://{controller}",
            "controller.quorum.voters": f"1@{controller}",
            # Relative, because a path here could not hold a comma, a backslash or an accent.
            "log.dirs": "data",
            **(properties or {}),
        }

    def _launch(self) -> None:
        config = self._write("server.properties", self.properties)
        is_only_node = "," not in self.properties["controller.quorum.voters"]
        jars, program = self._jars(), find_java()
        self._archive = ClassArchive(program, jars, self.folder / "classes.jsa")
        classes = os.pathsep.join(map(str, jars))
        java = [str(program), *JAVA_OPTIONS, f"-Xmx{self._heap}", "-cp", classes]
        if not (self.folder / "data" / "meta.properties").exists():
            arguments = ["format", f"--cluster-id={self._cluster_id}", f"--config={config}"]
            tool = [*java, *self._archive.read_options(), "kafka.tools.StorageTool"]
            self._format_data([*tool, *arguments], cwd=self.folder)
        elif not self._stopped_cleanly.exists() and is_only_node:
            self._remove_dead_broker([*java, *self._archive.read_options(), "kafka.Kafka"])
        self._stopped_cleanly.unlink(missing_ok=True)
        broker = [*java, *self._archive.read_or_write_options(), "kafka.Kafka"]
        self._spawn([*broker, config], cwd=self.folder)

    def _jars(self) -> list[Path]:
        return kafka_jars()

    def _write(self, name: str, properties: Mapping[str, str]) -> str:
        lines = (f"{key}={value}\n" for key, value in properties.items())
        write_private(self.folder / name, "".join(lines))
        return name

    def _remove_dead_broker(self, kafka: list[str]) -> None:
        """Run the controller alone, until it has taken the partitions from the killed broker.

        Otherwise the new broker first leads them in the old one's name, and then loses them for a
        moment. Kafka takes a partition without a leader for a deleted one, and writes no commit or
        abort marker to it. A transaction that ends then stays open there, and stops its readers.
        """
        alone = self.properties | {
            "process.roles": "controller",
            "listeners": f"CONTROLLER://{LOOPBACK}:{self._controller_port}",
        }
        child = self._spawn([*kafka, self._write("controller.properties", alone)], cwd=self.folder)
        self._wait_for(lambda: _unregister_broker(self._controller_port, int(alone["node.id"])))
        child.end(signal.SIGKILL)
        self.log.write_bytes(b"")  # it would say that Kafka has started

    def stop(self) -> None:
        # One that is stopped while starting may not give its partitions up, and has loaded too few
        # classes for them to be worth keeping.
        started = self.running and self._is_ready()
        if self._end(self.stop_signal) == CLEAN_EXIT and started:
            self._archive.save()
            with suppress(OSError):  # without it, the next start only takes longer
                self._stopped_cleanly.touch()

    def _is_ready(self) -> bool:
        # Asking over the network would need the credentials of whichever listeners it was given.
        return STARTED in self.log.read_bytes()


def _unregister_broker(port: int, broker: int) -> bool:
    """Whether the controller has stored that the broker is gone. librdkafka cannot ask it."""
    request = _REQUEST.pack(_UNREGISTER_BROKER, 0, 1, -1, broker)
    try:
        with socket.create_connection((LOOPBACK, port), timeout=5) as connection:
            connection.sendall(len(request).to_bytes(4) + request)
            [code] = _ERROR_CODE.unpack(connection.recv(_ERROR_CODE.size, socket.MSG_WAITALL))
    except (OSError, struct.error):  # it is still starting
        return False
    return code in _DONE


class ClassArchive:
    """A JVM class-data archive, which halves the time that Kafka takes to start.

    The first broker to stop cleanly writes it to `draft`, and later ones map it.
    """

    def __init__(self, java: Path, jars: Sequence[Path], draft: Path) -> None:
        version = version_text(java)
        # Java uses an archive only with the very files that it was made from.
        made_from = repr([version, *((jar, jar.stat().st_mtime) for jar in jars)])
        name = hashlib.sha256(made_from.encode()).hexdigest()[:16]
        self._path = cache_folder() / "classes" / f"{name}.jsa"
        self._draft = draft
        # It is a layer over the JDK's own archive, which some builds do not have.
        self._supported = "sharing" in version
        draft.unlink(missing_ok=True)

    def read_options(self) -> list[str]:
        return [f"-XX:SharedArchiveFile={self._path}"] if self._path.exists() else []

    def read_or_write_options(self) -> list[str]:
        writing = [f"-XX:ArchiveClassesAtExit={self._draft}"] if self._supported else []
        return self.read_options() or writing

    def save(self) -> None:
        """Call only after a clean exit: a kill may leave half a draft."""
        if self._draft.exists():
            # It only saves time, so a full or read-only cache is no reason to fail a stop.
            with suppress(OSError, KeylaneError), cache_lock(self._path.parent):
                moved = Path(shutil.move(self._draft, self._path.with_suffix(".new")))
                with moved.open("rb") as file:
                    os.fsync(file.fileno())
                moved.replace(self._path)
