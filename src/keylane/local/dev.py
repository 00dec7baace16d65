"""What `keylane dev` keeps in a project's `.keylane/` folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from keylane.local.files import keeping_data, kept_secret, write_private
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import when_we_end
from keylane.local.services import EmbeddedServices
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
)


def dev_settings(given: Settings, services: EmbeddedServices) -> Settings:
    """The given settings, but on the embedded services, with a token and a free HTTP port."""
    defaults = {
        "KEYLANE_API_TOKEN": kept_secret(given.directory / ENV_FILE.with_name("token")),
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
def announced(settings: Settings, http_address: str | None) -> Iterator[None]:
    """`.keylane/env` exists for the length of the block, so its presence means "ready"."""
    path = settings.directory / ENV_FILE
    variables = {name: settings.variables[name] for name in SHARED if name in settings.variables}
    if http_address:
        variables["KEYLANE_HTTP_ADDRESS"] = http_address
    with when_we_end('rm -f -- "$1"', path):
        write_private(path, "".join(_line(*each) for each in variables.items()))
        yield


def _line(name: str, value: str) -> str:
    """Bare where it can be, for `export $(cat ...)`; otherwise quoted as dotenv reads it."""
    if not any(each.isspace() or each in "#'\"\\" for each in value):
        return f"{name}={value}\n"
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"\n'


def claim_folder(folder: Path) -> None:
    """Keep the data out of git, and remove the settings that a power cut left behind."""
    with keeping_data(folder):
        (folder / ".gitignore").write_text("*\n")
        (folder / ENV_FILE.name).unlink(missing_ok=True)
