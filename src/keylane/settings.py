"""Settings: environment variables, over the lines of `.keylane/env`."""

import os
import re
from pathlib import Path
from typing import Annotated

from dotenv import dotenv_values
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from keylane.errors import UsageError
from keylane.hash_order import DEFAULT_SEED
from keylane.scrubbing import remember

PREFIX = "KEYLANE_"
ENV_FILE = Path(".keylane", "env")
_SERVICE_LINK = re.compile(r"_SERVICE_HOST$|(?=(_SERVICE)?_PORT(_|$))")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, extra="ignore")

    kafka_bootstrap_servers: str | None = None
    database_url: SecretStr | None = None
    environment: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")] = "default"
    partitions: Annotated[int, Field(ge=1, le=1000)] | None = None
    http_address: Annotated[str, Field(pattern=r"^.*:\d{1,5}$")] = "127.0.0.1:8470"
    api_token: SecretStr | None = None
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 15
    grace_seconds: Annotated[float, Field(ge=0, le=86400)] = 60
    retention_days: Annotated[float, Field(gt=0, le=36500)] = 30
    dead_letter_days: Annotated[float, Field(gt=0, le=36500)] = 30
    worker_capacity: Annotated[int, Field(ge=1)] = 1000
    max_processes: Annotated[int, Field(ge=1)] = 16
    max_abandoned_threads: Annotated[int, Field(ge=1)] = 100
    max_journal_mb: Annotated[int, Field(ge=1, le=512)] = 64
    hash_seed: Annotated[int, Field(ge=0, lt=2**32)] = DEFAULT_SEED
    artifacts: str | None = None
    chromium: str | None = None
    browser_sandbox: bool = True
    temporal_address: str | None = None
    temporal_namespace: str = "default"
    temporal_api_key: SecretStr | None = None
    temporal_tls: bool | None = None
    temporal_tls_ca: Path | None = None
    temporal_tls_cert: Path | None = None
    temporal_tls_key: Path | None = None
    temporal_poll_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 5

    # Not variables: `load_settings` fills these in.
    directory: Path = Path()
    variables: dict[str, str] = Field(default_factory=dict, repr=False)

    def family(self, prefix: str) -> dict[str, str]:
        """The variables named `KEYLANE_<prefix><NAME>`, by lower-case name."""
        start = PREFIX + prefix
        return {
            name.removeprefix(start).lower(): value
            for name, value in self.variables.items()
            if name.startswith(start)
        }

    def kafka_client(self) -> dict[str, str]:
        """What every Kafka client is given: `KEYLANE_KAFKA_SASL_USERNAME` is `sasl.username`."""
        if not self.kafka_bootstrap_servers:
            raise _missing("KAFKA_BOOTSTRAP_SERVERS", "your Kafka cluster, as host:port")
        passed = {name.replace("_", "."): value for name, value in self.family("KAFKA_").items()}
        return passed | {"bootstrap.servers": self.kafka_bootstrap_servers}

    def database(self) -> str:
        if not self.database_url:
            raise _missing("DATABASE_URL", "your PostgreSQL, as postgresql://user:password@host/db")
        return self.database_url.get_secret_value()

    def topic(self, name: str) -> str:
        """The full name of one of Keylane's topics. Groups and transactional ids use it too."""
        return f"keylane.{self.environment}.{name}"


def kafka_variable(name: str) -> str:
    """The variable that sets this property of Kafka's client."""
    return f"{PREFIX}KAFKA_{name.replace('.', '_').upper()}"


def _missing(name: str, meaning: str) -> UsageError:
    return UsageError(
        f"{PREFIX}{name} is not set. Set it to {meaning}, or start `keylane dev` in this folder."
    )


def _is_service_link(name: str) -> bool:
    """Kubernetes gives a pod KEYLANE_KAFKA_PORT and others for a Service named keylane-kafka."""
    services = (name[: found.start()] for found in _SERVICE_LINK.finditer(name))
    return any(f"{service}_SERVICE_HOST" in os.environ for service in services)


def load_settings(directory: Path = Path()) -> Settings:
    saved = dotenv_values(directory / ENV_FILE, encoding="utf-8-sig", interpolate=False)
    variables = {
        name: value
        for source in (saved, os.environ)
        for name, value in source.items()
        if name.startswith(PREFIX) and value and not _is_service_link(name)
    }
    remember(os.environ)  # a project's code may take a secret out once it has read it
    return settings_from(variables, directory)


def settings_from(variables: dict[str, str], directory: Path) -> Settings:
    remember(variables)
    fields = {name.removeprefix(PREFIX).lower(): value for name, value in variables.items()}
    try:
        return Settings(**fields | {"directory": directory.resolve(), "variables": variables})  # type: ignore[arg-type]
    except ValidationError as error:
        causes = (f"{PREFIX}{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise UsageError("\n".join(causes)) from None
