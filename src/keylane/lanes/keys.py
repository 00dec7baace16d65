"""Keys: finding one in a payload, its text, and the lane that it names."""

import re
from decimal import Decimal, InvalidOperation
from hashlib import blake2b
from typing import Any

import msgspec

from keylane.scrubbing import HIDDEN

# Past this power of ten a number keeps its exponent, so a short event cannot make a huge key.
_PLAIN_EXPONENT = 400
_TENANT_LENGTH = 200

# In JSON: a text that may be a decimal with a needless zero.
PADDED = re.compile(r'"(?<!\\")-?[0-9]+\.[0-9]*0"')

_canonical = msgspec.json.Encoder(order="sorted")


class DotPath:
    """A path into a payload, such as `order.items.0.sku`. A header's name may have dots."""

    def __init__(self, path: str) -> None:
        before, headers, header = f".{path}".partition("._kafka.headers.")
        self._is_header = bool(headers)
        names = before.split(".")[1:] + (["_kafka", "headers", header] if headers else [])
        self.root = names[0]
        self._segments = [
            (name, int(name) if name.isascii() and name.isdigit() and len(name) < 20 else None)
            for name in names
        ]

    def find(self, value: Any) -> Any:
        """The value at this path, or None."""
        for name, index in self._segments:
            if isinstance(value, dict):
                value = value.get(name)
            elif isinstance(value, list) and index is not None and index < len(value):
                value = value[index]
            else:
                return None
        # Hidden credentials all read alike, which would make one key or one id of them all.
        return None if self._is_header and value == HIDDEN else value

    def put(self, whole: dict[str, Any], value: Any) -> None:
        """Set it in place. Whatever is in the way becomes an object."""
        place: Any = whole
        for (name, index), below in zip(self._segments, [*self._segments[1:], None], strict=True):
            at = index if isinstance(place, list) else name
            inner = place[at] if isinstance(place, list) else place.get(at)  # type: ignore[index]
            if not below:
                inner = value
            elif not isinstance(inner, dict) and not (
                isinstance(inner, list) and below[1] is not None and below[1] < len(inner)
            ):
                inner = {}
            place[at] = inner
            place = inner


def without_zeros(digits: str) -> str:
    """A number that has no exponent, with no needless zero after its point."""
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _canonical_number(text: str) -> msgspec.Raw:
    """One spelling for each value: no needless zero, sign or exponent, and no rounding."""
    try:
        number = Decimal(text)
    except InvalidOperation:  # an exponent of more than 18 digits
        return msgspec.Raw(text)
    if not number:
        return msgspec.Raw("0")
    if abs(number.adjusted()) <= _PLAIN_EXPONENT:
        digits, exponent = f"{number:f}", ""
    else:
        digits, _, power = f"{number:e}".partition("e")
        exponent = f"e{power}"
    return msgspec.Raw(without_zeros(digits) + exponent)


_exact = msgspec.json.Decoder(float_hook=_canonical_number)


def decode_exactly(text: bytes) -> Any:
    """Decode JSON for `key_text`. Floats would round, and so make two keys into one."""
    return _exact.decode(text)


def key_text(value: Any) -> str:
    """The text by which a key is compared: a string is itself, all else its canonical JSON."""
    if isinstance(value, str):
        return value
    return _canonical.encode(decode_exactly(msgspec.json.encode(value))).decode()


def decimal_key_text(value: Any) -> str:
    """`key_text`, of a value whose texts such as "42.00" are a format's decimals."""
    text = _canonical.encode(value).decode()
    trimmed = PADDED.sub(lambda quoted: without_zeros(quoted[0][:-1]) + '"', text)
    return key_text(decode_exactly(trimmed.encode()))


def tenant_name(key: str) -> str:
    """A tenant is compared as a key is. A long one is cut, and a digest keeps it apart."""
    if len(key) <= _TENANT_LENGTH:
        return key
    return f"{key[: _TENANT_LENGTH - 33]}…{_digest(b'tenant', '', key)}"


def lane_id(agent: str, key: str) -> str:
    """The lane of a key, given as its text."""
    return _digest(b"key", agent, key)


def event_lane_id(agent: str, event_id: str) -> str:
    """The lane of an event that has an id and no key."""
    return _digest(b"event", agent, event_id)


def lone_lane_id(agent: str, run_id: str) -> str:
    """The lane of a run that has neither, which it shares with no other."""
    return _digest(b"run", agent, run_id)


def session_id(owner: str, key: str | None) -> str:
    """`owner` is an agent's name, which holds no slash, or a slash and a scope."""
    name = owner if key is None else f"{owner}/{key}"
    return blake2b(name.encode(), digest_size=16, person=b"session").hexdigest()


def event_id_digest(event_id: bytes) -> str:
    return blake2b(event_id, digest_size=16, person=b"event id").hexdigest()


def _digest(kind: bytes, agent: str, text: str) -> str:
    # An agent's name holds no slash, so no two pairs join to the same text.
    joined = f"{agent}/{text}".encode(errors="surrogatepass")
    return blake2b(joined, digest_size=16, person=kind).hexdigest()
