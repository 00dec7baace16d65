"""The schema registry: its settings, and fetching a schema with all that it refers to."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from keylane.formats.codec import BadRecord, Unavailable
from keylane.formats.framing import SchemaId
from keylane.scrubbing import declare, remember
from keylane.settings import PREFIX, Settings

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

FAMILY = "SCHEMA_REGISTRY_"
URL = f"{PREFIX}{FAMILY}URL"
FORMATS = {"AVRO": "avro", "PROTOBUF": "protobuf", "JSON": "json-schema"}

# Whoever waits for the registry asks again, so the client itself does not.
_DEFAULTS = {"timeout": 5.0, "max.retries": 0, "cache.latest.ttl.sec": 60.0}
_NUMBERS = {*_DEFAULTS, "retries.wait.ms", "retries.max.wait.ms", "cache.capacity"}
_LOGIN = "basic.auth.user.info"
_ADDRESS = re.compile(r"(https?://)(?:(.*)@)?([^@\s]+)", re.IGNORECASE)
_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA = 40401, 40402, 40403


class Unwritable(Unavailable):
    """The registry has answered, and the subject cannot be written as it now is."""


@dataclass(frozen=True)
class Fetched:
    """`references` has all that the schema needs, by name, each after those that it needs."""

    text: str
    references: dict[str, str]


class Registry:
    """Any thread may fetch. Nothing is cached here."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables
        self._idle: list[SchemaRegistryClient] = []
        self._name = "the schema registry"
        self.refresh_seconds = 60.0

    def check(self) -> None:
        """Raises `Unavailable` if a setting is missing or wrong. Asks nobody."""
        self._idle.append(self._take_client())

    def writers_schema(self, schema_id: SchemaId, format: str) -> Fetched:
        def fetch(form: str | None) -> "Schema":
            with self._asking(f"schema {schema_id}", unknown_is_bad=True) as client:
                if isinstance(schema_id, int):
                    return client.get_schema(schema_id, fmt=form)
                return client.get_schema_by_guid(str(schema_id), fmt=form)

        schema = fetch(None)
        if (found := self._format_of(schema)) != format:
            raise BadRecord(f"its schema, {schema_id}, is for the format `{found}`, not `{format}`")
        if form := _form(format):
            schema = fetch(form)
        return self._with_references(schema, form)

    def latest(self, subject: str, format: str) -> tuple[int, Fetched]:
        with self._asking(f"subject {subject}") as client:
            latest = client.get_latest_version(subject)
        if (found := self._format_of(latest.schema)) != format:
            raise Unwritable(f"the subject {subject} is for the format `{found}`, not `{format}`")
        if _transforms(latest.schema):
            raise Unwritable(
                f"the subject {subject} has a rule that changes what is written, such as "
                "encryption, and Keylane runs no such rules"
            )
        if form := _form(format):
            with self._asking(f"subject {subject}") as client:
                latest = client.get_version(subject, latest.version or "latest", fmt=form)
        if latest.schema_id is None:
            raise Unavailable(f"{self._name} gave no id for the subject {subject}")
        return latest.schema_id, self._with_references(latest.schema, form)

    def _format_of(self, schema: "Schema") -> str:
        if not isinstance(schema.schema_str, str):
            raise Unavailable(f"{self._name} answered with no schema: check {URL}")
        return FORMATS.get(schema.schema_type or "AVRO", "unknown")

    def _with_references(self, schema: "Schema", form: str | None) -> Fetched:
        found: dict[str, str] = {}
        seen: set[str] = set()

        def follow(referrer: "Schema") -> None:
            for each in referrer.references or ():
                if (name := each.name or "") not in seen:
                    seen.add(name)
                    subject, version = each.subject or "", each.version or -1
                    with self._asking(f"subject {subject} of version {version}") as client:
                        referred = client.get_version(subject, version, True, form).schema
                    follow(referred)
                    found[name] = referred.schema_str or ""

        follow(schema)
        return Fetched(schema.schema_str or "", found)

    @contextmanager
    def _asking(self, what: str, unknown_is_bad: bool = False) -> Iterator["SchemaRegistryClient"]:
        """Nothing that the other side says is repeated: it may quote the credentials."""
        from confluent_kafka.schema_registry.error import SchemaRegistryError

        client = self._take_client()
        try:
            yield client
        except SchemaRegistryError as error:
            status, code = error.http_status_code, error.error_code
            if status == 404 and code == _NO_SCHEMA and unknown_is_bad:
                raise BadRecord(f"the schema registry has no {what}") from None
            if status == 404 and code in (_NO_SUBJECT, _NO_VERSION):
                raise Unavailable(f"{self._name} has no {what}: register it") from None
            advice = {401: "its credentials", 403: "its credentials' rights", 404: URL}.get(status)
            cause = f"{self._name} answered HTTP {status} when asked for {what}"
            raise Unavailable(f"{cause}: check {advice}" if advice else cause) from None
        except Exception as error:  # the client lets those of its HTTP library through
            raise Unavailable(f"{self._name} {_failure(error)}") from None
        finally:
            # They have no bound, and do not tell one form from another.
            client.clear_caches()  # type: ignore[no-untyped-call]
            self._idle.append(client)

    def _take_client(self) -> "SchemaRegistryClient":
        """Each request has a client to itself, so that none is answered from another's cache."""
        with suppress(IndexError):
            return self._idle.pop()
        config = _config(self._variables)
        self._name = f"the schema registry at {config['url']}"
        self.refresh_seconds = config["cache.latest.ttl.sec"]
        return _client(config)


def _form(format: str) -> str | None:
    """Protobuf is asked for as a descriptor, which needs no compiler."""
    return "serialized" if format == "protobuf" else None


def _transforms(schema: "Schema") -> bool:
    rules = schema.rule_set.to_dict() if schema.rule_set else {}
    return any(
        rule.get("kind") == "TRANSFORM" and rule.get("mode") != "READ" and not rule.get("disabled")
        for phase in ("domainRules", "encodingRules")
        for rule in rules.get(phase) or ()
    )


def _failure(error: Exception) -> str:
    kind = type(error).__name__
    if kind == "ConnectError":
        return f"cannot be reached: {error}"
    if "Timeout" in kind:
        return "did not answer in time"
    if isinstance(error, ValueError | TypeError | AttributeError | KeyError):
        return f"did not answer as a registry does: check {URL} and the {PREFIX}{FAMILY} settings"
    return f"could not be asked ({kind})"


def _variable(setting: str) -> str:
    return PREFIX + FAMILY + setting.strip().replace(".", "_").upper()


def _config(variables: dict[str, str]) -> dict[str, Any]:
    given = {name.replace("_", "."): value.strip() for name, value in variables.items()}
    if not given.get("url"):
        raise Unavailable(f"{URL} is not set. Set it to your schema registry, as http://host:8081")
    config: dict[str, Any] = _DEFAULTS | given
    for name in _NUMBERS & given.keys():
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", given[name]):
            raise Unavailable(f"{_variable(name)} must be a number")
        config[name] = float(given[name])
    urls = []
    for url in re.split(r",\s*(?=https?://)", given["url"]):
        if not (found := _ADDRESS.fullmatch(url.strip())):
            raise Unavailable(f"{URL} must be an address such as https://host:8081")
        urls.append(found[1].lower() + found[3])  # the HTTP library logs its URLs
        if found[2] and config.setdefault(_LOGIN, unquote(found[2])) != unquote(found[2]):
            raise Unavailable(f"{URL} and {_variable(_LOGIN)} give two logins: keep one")
    if ":" not in config.get(_LOGIN, ":"):
        raise Unavailable(f"the login in {_variable(_LOGIN)} or {URL} must be user:password")
    return config | {"url": ",".join(urls)}


def _client(config: dict[str, Any]) -> "SchemaRegistryClient":
    from confluent_kafka.schema_registry import SchemaRegistryClient

    try:
        return SchemaRegistryClient(config)
    except (ValueError, TypeError, OSError) as error:
        if names := str(error).partition("Unrecognized properties:")[2]:
            unknown = ", ".join(map(_variable, names.split(",")))
            raise Unavailable(f"the schema registry's client has no setting {unknown}") from None
        cause = str(error).replace(config.get("proxy", "\0"), "the proxy")
        if isinstance(error, OSError):
            cause = f"a file of {_variable('ssl')}_* cannot be used: {error.strerror}"
        raise Unavailable(f"the {PREFIX}{FAMILY} settings are wrong: {cause}") from None


def registry_of(settings: Settings) -> Registry:
    return _registry(frozenset(settings.family(FAMILY).items()))


@lru_cache(maxsize=8)
def _registry(variables: frozenset[tuple[str, str]]) -> Registry:
    if login := dict(variables).get(_LOGIN.replace(".", "_")):
        declare([_variable(_LOGIN)])
        remember({_variable(_LOGIN): login.partition(":")[2]})
    return Registry(dict(variables))
