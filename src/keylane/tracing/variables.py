"""What the standard `OTEL_*` variables ask for. This imports nothing of OpenTelemetry."""

import os
import re
from importlib.util import find_spec
from typing import Literal
from urllib.parse import urlsplit

from keylane.errors import UsageError
from keylane.project.fields.basics import is_http_address

Exporter = Literal["grpc", "http/protobuf", "console"]

GRPC_PORT = "4317"
MODULES: dict[Exporter, str] = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
    "console": "opentelemetry.sdk.trace",
}
# The SDK's own 2,048 spans and 5 s would lose more under load and in a crash.
_BATCHING = {
    "OTEL_BSP_MAX_QUEUE_SIZE": 20_000,
    "OTEL_BSP_SCHEDULE_DELAY": 500,
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 512,
}


def wanted_exporters() -> list[Exporter]:
    """None unless a variable says where spans go. Raises `UsageError` if they cannot go there."""
    if _value("OTEL_SDK_DISABLED").lower() == "true":
        return []
    listed = _value("OTEL_TRACES_EXPORTER").lower() or ("otlp" if _otlp("ENDPOINT")[1] else "")
    names = dict.fromkeys(name.strip() for name in listed.split(","))
    exporters = [_exporter(name) for name in names if name not in ("", "none")]
    if not all(_installed(MODULES[each]) for each in exporters):
        raise UsageError(
            "the OTEL_* variables ask for traces, which need the extra `otel`: "
            "pip install 'keylane[otel]'"
        )
    return exporters


def batching() -> list[int]:
    """How many spans may wait, for how many milliseconds, and how many go at once."""
    for name in _BATCHING:
        if not re.fullmatch(r"\d{0,9}", _value(name)):
            raise UsageError(f"{name} must be a whole number")
    return [max(1, int(_value(name) or usual)) for name, usual in _BATCHING.items()]


def objection() -> str | None:
    """Why the traces that were asked for will not be exported."""
    try:
        if wanted_exporters():
            batching()
    except UsageError as error:
        return f"no spans are exported: {error}"
    return None


def _exporter(name: str) -> Exporter:
    if name == "console":
        return "console"
    if name != "otlp":
        raise UsageError(f"OTEL_TRACES_EXPORTER is {name[:50]!r}, and not otlp, console or none")
    (where, endpoint), (how, protocol) = _otlp("ENDPOINT"), _otlp("PROTOCOL")
    if protocol.lower() == "grpc" or (not protocol and _has_grpc_port(endpoint)):
        return "grpc"
    if protocol.lower() not in ("", "http/protobuf"):
        raise UsageError(f"{how} is {protocol[:50]!r}, and not grpc or http/protobuf")
    if endpoint and not is_http_address(endpoint):
        raise UsageError(f"{where} must be an address such as http://collector:4318")
    return "http/protobuf"


def _has_grpc_port(endpoint: str) -> bool:
    try:
        return (urlsplit(endpoint).netloc or endpoint).endswith(f":{GRPC_PORT}")
    except ValueError:
        return False


def _otlp(setting: str) -> tuple[str, str]:
    """The variable that counts, and its value."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    name = own if _value(own) else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, _value(name)


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of a package that it is in
        return False
