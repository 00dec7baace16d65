"""Reads an event's `traceparent` and `tracestate`, as W3C Trace Context defines them.

The SDK's own reader logs what it refuses, which would quote a header for every such record.
"""

import re
from collections.abc import Mapping

from keylane.messages.traces import PARENT_HEADER, STATE_HEADER, Trace

MAX_HEADER_LENGTH = 512
MAX_STATE_MEMBERS = 32

_PARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    r"-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)
_KEY = r"[a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13}"
_MEMBER = re.compile(rf"(?:{_KEY})=[ -+\--<>-~]{{1,256}}")


def sent_from(headers: Mapping[str, object]) -> Trace | None:
    """The sender's trace, with its span as the parent. None if it is missing or invalid."""
    found = _PARENT.fullmatch(_header(headers, PARENT_HEADER))
    if not found or (found["version"] == "00" and found["more"]):
        return None
    sampled = bool(int(found["flags"], 16) & 1)
    return Trace(found["trace"], sampled, found["span"], _state(_header(headers, STATE_HEADER)))


def _header(headers: Mapping[str, object], name: str) -> str:
    value = headers.get(name) or next((v for k, v in headers.items() if k.lower() == name), None)
    return value.strip(" \t") if isinstance(value, str) and len(value) <= MAX_HEADER_LENGTH else ""


def _state(text: str) -> str | None:
    members = [member for each in text.split(",") if (member := each.strip(" \t"))]
    keys = {member.partition("=")[0] for member in members}
    valid = len(keys) == len(members) <= MAX_STATE_MEMBERS and all(map(_MEMBER.fullmatch, members))
    return ",".join(members) if members and valid else None
