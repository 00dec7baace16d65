"""Kafka and PostgreSQL together, on one data folder."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from keylane.errors import Conflict
from keylane.local.files import keeping_data, try_lock, write_private
from keylane.local.kafka import Kafka
from keylane.local.ports import free_port
from keylane.local.postgres import Postgres
from keylane.local.process import Server

log = structlog.get_logger()


@dataclass(frozen=True)
class EmbeddedServices:
    broker: Kafka
    postgres: Postgres

    @property
    def kafka(self) -> str:
        return self.broker.bootstrap

    @property
    def database(self) -> str:
        return self.postgres.url

    @property
    def servers(self) -> tuple[Server, ...]:
        return self.broker, self.postgres

    def revive(self) -> None:
        """Start again a server that has ended."""
        for server in self.servers:
            if not server.running:
                log.warning("embedded service ended; starting it again", service=server.name)
                server.start()


@contextmanager
def embedded_services(
    folder: Path, *, kafka_properties: Mapping[str, str] | None = None, kafka_heap: str = "1g"
) -> Iterator[EmbeddedServices]:
    """Run both servers, with their data in `folder`, until the block ends."""
    with owning(folder), running_services(folder, kafka_properties, kafka_heap) as services:
        yield services


@contextmanager
def running_services(
    folder: Path, kafka_properties: Mapping[str, str] | None = None, kafka_heap: str = "1g"
) -> Iterator[EmbeddedServices]:
    """The same, for a caller that is already `owning` the folder."""
    kafka_port, postgres_port = (_kept_port(folder / f"{n}.port") for n in ("kafka", "postgres"))
    services = EmbeddedServices(
        Kafka(folder / "kafka", kafka_port, kafka_properties, heap=kafka_heap),
        Postgres(folder / "postgres", postgres_port),
    )
    try:
        _on_both(services, Server.launch)
        for server in services.servers:
            server.wait_ready()
        yield services
    finally:
        _on_both(services, Server.stop)


def _on_both(services: EmbeddedServices, action: Callable[[Server], None]) -> None:
    """Kafka takes longer, so it gets this thread, which Ctrl-C can interrupt."""
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(action, services.postgres)
        action(services.broker)
        beside.result()


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    with keeping_data(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("wb")
    with lock:
        if not try_lock(lock):
            raise Conflict(
                f"Another `keylane dev` is using {folder}. Stop it, or use `keylane run` to add "
                "a process to it."
            )
        yield


def _kept_port(path: Path) -> int:
    """The last start's port if it is free, so that clients which outlived it find it again."""
    with keeping_data(path.parent):
        port = free_port(int(path.read_text()) if path.exists() else None)
        write_private(path, str(port))
    return port
