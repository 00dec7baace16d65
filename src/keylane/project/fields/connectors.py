"""The fields of a connector's file, with their defaults and limits."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from keylane.project.fields.basics import (
    DotPath,
    PositiveSeconds,
    Seconds,
    Section,
    Text,
    Topic,
    condition_over,
    matching,
    one_or_more,
)

Format = Literal["json", "avro", "protobuf", "json-schema", "debezium", "text", "bytes"]
WITH_SCHEMA = ("avro", "protobuf", "json-schema")


class HeaderPath(Section):
    """A header's value, from what is written."""

    path: DotPath


def _header(value: object) -> str | HeaderPath:
    if isinstance(value, str | HeaderPath):
        return value
    if isinstance(value, dict) and [*value] == ["path"] and isinstance(value["path"], str):
        try:
            return HeaderPath(path=value["path"])
        except ValidationError as error:
            raise error.errors()[0]["ctx"]["error"] from None
    raise ValueError("expected text, or `{path: a.b}` for a part of what is written")


Name = Annotated[str, matching(r"[^\x00-\x1f]{1,255}", "one line of up to 255 characters")]
Header = Annotated[str | HeaderPath, BeforeValidator(_header)]


class ConnectorConfig(Section):
    topic: Topic
    auto_offset_reset: Literal["latest", "earliest"] = "latest"
    group_id: str | None = None


def _signal_name(name: str) -> str:
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise ValueError("a signal's name is printable text of 1 to 200 characters")
    return name


def _signal(value: object) -> object:
    if isinstance(value, str | bool):
        raise ValueError("write `signal: {name: paid, key: order_id}`, with the path of the key")
    return value


class SignalSpec(Section):
    """Makes a connector's records signals, for the run that holds the key at `key`."""

    name: Annotated[str, AfterValidator(_signal_name)]
    key: DotPath
    keep_for: PositiveSeconds = 86400


class ConnectorSpec(Section):
    name: Name
    type: Literal["kafka"] = "kafka"
    mode: Literal["inbound", "outbound"]
    connection: str | None = None
    config: ConnectorConfig
    agents: Annotated[tuple[str, ...], Field(min_length=1)]
    format: Format = "json"
    key_format: Format | None = None
    # Inbound.
    decode: Text | None = None
    when: Annotated[str, condition_over("input")] | None = None
    event_id: (
        Annotated[tuple[DotPath, ...], BeforeValidator(one_or_more), Field(min_length=1)] | None
    ) = None
    dedupe_for: Seconds = 86400
    signal: Annotated[SignalSpec | None, BeforeValidator(_signal)] = None
    # Outbound.
    statuses: Annotated[
        tuple[Literal["completed", "failed", "cancelled"], ...], Field(min_length=1)
    ] = ("completed",)
    value: Literal["result", "output"] = "result"
    key: DotPath | None = None
    headers: dict[Name, Header] = Field(default_factory=dict)
    subject: Text | None = None
    message: Text | None = None
    encode: Text | None = None
