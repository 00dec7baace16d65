"""Kafka and PostgreSQL together, on the `.keylane/` folder of `keylane dev`."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from keylane.errors import Conflict
from keylane.local.files import explain_disk_errors, stored_secret, try_lock, write_private
from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.postgres import Postgres
from keylane.local.process import Server, run_at_exit
from keylane.settings import ENV_FILE, Settings, settings_from

log = structlog.get_logger()

DEFAULT_HTTP_PORT = 8470

# What another command needs to reach the same system. No other variable is written to disk.
SHARED = (
    "KEYLANE_KAFKA_BOOTSTRAP_SERVERS",
    "KEYLANE_DATABASE_URL",
    "KEYLANE_ENVIRONMENT",
    "KEYLANE_PARTITIONS",
    "KEYLANE_ARTIFACTS",
    "KEYLANE_API_TOKEN",
    "KEYLANE_HASH_SEED",
)
SHARED_FAMILY = "KEYLANE_SCHEMA_REGISTRY_"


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

    def restart_ended(self) -> None:
        for server in self.servers:
            if not server.running:
                log.warning("embedded service ended; starting it again", service=server.name)
                server.start()


@contextmanager
def embedded_services(
    folder: Path, *, kafka_properties: Mapping[str, str] | None = None, kafka_heap: str = "1g"
) -> Iterator[EmbeddedServices]:
    """Run both servers, with their data in `folder`, until the block ends."""
    with lock_folder(folder), running_services(folder, kafka_properties, kafka_heap) as services:
        yield services


@contextmanager
def running_services(
    folder: Path, kafka_properties: Mapping[str, str] | None = None, kafka_heap: str = "1g"
) -> Iterator[EmbeddedServices]:
    """The same, for a caller that has already locked the folder."""
    kafka_port, postgres_port = (_stored_port(folder / f"{n}.port") for n in ("kafka", "postgres"))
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
def lock_folder(folder: Path) -> Iterator[None]:
    with explain_disk_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("wb")
    with lock:
        if not try_lock(lock):
            raise Conflict(
                f"Another `keylane dev` is using {folder}. Stop it, or use `keylane run` to add "
                "a process to it."
            )
        yield


def _stored_port(path: Path) -> int:
    """The last start's port if it is free, so that clients which outlived it find it again."""
    with explain_disk_errors(path.parent):
        port = free_port(int(path.read_text()) if path.exists() else None)
        write_private(path, str(port))
    return port


def dev_settings(given: Settings, services: EmbeddedServices) -> Settings:
    """The given settings, but on the embedded services, with a token and a free HTTP port."""
    defaults = {
        "KEYLANE_API_TOKEN": stored_secret(given.directory / ENV_FILE.with_name("token")),
        "KEYLANE_HTTP_ADDRESS": f"{LOOPBACK}:{free_port(DEFAULT_HTTP_PORT)}",
    }
    embedded = {
        "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": services.kafka,
        "KEYLANE_DATABASE_URL": services.database,
    }
    kept = {}
    for name, value in given.variables.items():
        if not name.startswith(("KEYLANE_KAFKA_", "KEYLANE_DATABASE_URL")):
            kept[name] = value
        elif value != embedded.get(name):
            log.warning("dev ignores this variable, but other commands obey it", variable=name)
    return settings_from(defaults | kept | embedded, given.directory)


@contextmanager
def publish_env_file(settings: Settings, http_address: str | None) -> Iterator[None]:
    """`.keylane/env` exists for the length of the block, so its presence means "ready"."""
    path = settings.directory / ENV_FILE
    names = [*SHARED, *(name for name in settings.variables if name.startswith(SHARED_FAMILY))]
    variables = {name: settings.variables[name] for name in names if name in settings.variables}
    if http_address:
        variables["KEYLANE_HTTP_ADDRESS"] = http_address
    with run_at_exit('rm -f -- "$1"', path):
        write_private(path, "".join(_env_line(*each) for each in variables.items()))
        yield


def _env_line(name: str, value: str) -> str:
    """Bare where it can be, for `export $(cat ...)`; otherwise quoted as dotenv reads it."""
    if not any(each.isspace() or each in "#'\"\\" for each in value):
        return f"{name}={value}\n"
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"\n'


def prepare_folder(folder: Path) -> None:
    """Keep the data out of git, and remove the settings that a power cut left behind."""
    with explain_disk_errors(folder):
        (folder / ".gitignore").write_text("*\n")
        (folder / ENV_FILE.name).unlink(missing_ok=True)
