"""Users' values as JSON and in their exact form, and the digests by which a replay knows them."""

import hashlib
import math
import sys
from collections import deque
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from pydantic_core import to_jsonable_python

from keylane.errors import StepFailed
from keylane.journal import exact
from keylane.journal.digits import WrittenFloat
from keylane.journal.entries import Stored
from keylane.journal.objects import Refused
from keylane.messages.depth import MAX_DEPTH, RECURSION_LIMIT, deeper_than, make_room

MAX_INLINE_BYTES = 64 * 1024
# A larger output is published as a reference to its artifact, so that the result fits a record.
MAX_PUBLISHED_BYTES = 900_000
MAX_RANGE = 10_000  # a longer one is not spelled out: it could fill the memory
MASK = "**********"
MIN_SECRET_LENGTH = 4  # a shorter one is not looked for within other text
_CONTAINERS = (dict, list, tuple, deque)
_ONLY_AS_KEYS = (bool, tuple, list, dict, frozenset)  # as values, msgspec needs no hook for these

make_room()


def _hook(value: object) -> Any:
    if type(value) is WrittenFloat:
        return msgspec.Raw(value.text)
    if value is None or type(value) in _ONLY_AS_KEYS:  # or it would be handed back for good
        raise TypeError(f"a dict's key is a {type(value).__name__}, which JSON cannot have")
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, exact.SECRETS):
        return MASK
    if hasattr(value, "model_dump"):  # a pydantic model
        return value.model_dump(mode="json")
    if isinstance(value, range) and value[MAX_RANGE:]:
        raise TypeError(f"a range of over {MAX_RANGE:,} numbers is not JSON. Make a list of it")
    if isinstance(value, deque | range):
        return list(value)
    return _not_json(value) if isinstance(value, Iterator) else _by_pydantic(value)


def _by_pydantic(value: object) -> Any:
    return to_jsonable_python(value, fallback=_not_json)


def _not_json(value: object) -> Any:
    cause = f"a {type(value).__name__} is not JSON"
    if hasattr(value, "DESCRIPTOR") and hasattr(value, "ListFields"):
        cause += (
            ". For a Protobuf message, return a dict of its fields, as from "
            "json_format.MessageToDict(message, preserving_proto_field_name=True)"
        )
    raise TypeError(cause)


_encode = msgspec.json.Encoder(enc_hook=_hook).encode
decode = msgspec.json.Decoder().decode


def encode(value: object, what: str) -> bytes:
    try:
        _spare_the_stack(value)
        data = _encode(value)
    except RecursionError:
        raise _too_deep(what) from None
    except UnicodeDecodeError:
        raise StepFailed(
            f"{what} cannot be stored: a model's plain `bytes` are text in JSON, and these are not "
            "UTF-8. Give the field the type `Base64Bytes`, or return the model's `model_dump()`"
        ) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        cause = "it holds a lone surrogate" if isinstance(error, UnicodeError) else error
        raise StepFailed(f"{what} cannot be stored: {cause}") from None
    if deeper_than(data, MAX_DEPTH):
        raise _too_deep(what)
    return data


def encode_unmasked(value: object, what: str) -> bytes:
    """For another agent, which must not get a mask in place of a secret."""
    sent = encode(value, what)
    if MASK.encode() in sent and exact.secrets_in(pack(value, what, stored=False).tree):
        raise StepFailed(
            f"{what} holds a secret, which would arrive masked. Send its get_secret_value()"
        )
    return sent


def _too_deep(what: str) -> StepFailed:
    cause = f"it holds itself, or is nested more than {MAX_DEPTH:,} deep"
    return StepFailed(f"{what} cannot be stored: {cause}")


def _spare_the_stack(value: object) -> None:
    """Where a project has lifted the recursion limit, a deep value would crash the process."""
    if sys.getrecursionlimit() <= 2 * RECURSION_LIMIT:
        return
    level: Collection[Any] = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH + 1):
        if not level:
            return
        level = {
            id(each): each
            for outer in level
            for each in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(each, _CONTAINERS)
        }.values()
    raise RecursionError


class Packed(NamedTuple):
    """A value that crosses a step."""

    json: bytes  # as people and models see it
    tree: Any = None  # its exact form, unless the JSON is that

    def unpack(self) -> Any:
        """A copy of the value."""
        return decode(self.json) if self.tree is None else exact.from_exact(self.tree)


def stored_forms(packed: Packed) -> tuple[bytes, bytes, tuple[str, ...]]:
    """Of a value that has an exact form: its JSON without its secrets, that form, and those."""
    secrets = tuple(sorted(exact.secrets_in(packed.tree)))
    shown = encode(masked(decode(packed.json), secrets), "it") if secrets else packed.json
    return shown, encode(packed.tree, "it"), secrets


def pack(value: object, what: str, *, stored: bool = True) -> Packed:
    """Raises `StepFailed` unless it will come back equal. If `stored`, in another process too."""
    try:
        _spare_the_stack(value)
        if exact.is_plain(value):
            return Packed(encode(value, what))
        tree = decode(encode(exact.to_exact(value), what))
        if stored:
            exact.from_exact(tree)
    except Refused as refusal:
        path = "".join(f"[{each!r:.50}]" for each in refusal.path[:10])
        raise StepFailed(f"{what} cannot be stored: {path and f'at {path}, '}{refusal}") from None
    except RecursionError:
        raise _too_deep(what) from None
    return Packed(_for_people(value), tree)


def keeps_its_type(value: object) -> bool:
    """Whether it could cross a step, in a form that is not just its JSON."""
    try:
        return pack(value, "it").tree is not None
    except StepFailed:
        return False


def _for_people(value: Any) -> bytes:
    try:
        return _encode(value)
    except Exception:  # JSON has no such keys, or a model's own serializer raised
        if type(value) is dict and all(type(name) is str for name in value):
            return _encode({name: msgspec.Raw(_for_people(each)) for name, each in value.items()})
        return _encode(ascii(value))


def as_json(value: Any) -> Any:
    """As people and models see it."""
    return value if exact.is_plain(value) else decode(_for_people(value))


def comparable(value: Any) -> Any:
    """As a condition reads it: its JSON, but with decimals as numbers, and with its secrets."""

    def fields(each: Any) -> Any:
        if isinstance(each, exact.SECRETS):
            return each.get_secret_value()
        return each.model_dump() if hasattr(each, "model_dump") else as_json(each)

    return _as_written(msgspec.to_builtins(value, builtin_types=[Decimal], enc_hook=fields))


def _as_written(value: Any) -> Any:
    """A condition's 99.99 is a float, which no decimal equals. NaN is above and below nothing."""
    if isinstance(value, dict):
        return {name: _as_written(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(each) for each in value]
    if not isinstance(value, Decimal | float):
        return value
    if math.isnan(near := float(value)):
        return None
    return near if Decimal(repr(near)) == value else value


def masked(value: Any, secrets: Collection[str]) -> Any:
    """A JSON value without these secrets."""
    if not secrets:
        return value
    if isinstance(value, dict):
        return {name: masked(each, secrets) for name, each in value.items()}
    if isinstance(value, list):
        return [masked(each, secrets) for each in value]
    if value is not None and str(value) in secrets:
        return MASK
    return hide(value, secrets) if isinstance(value, str) else value


def masked_detail(detail: dict[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    """What a wait shows to whoever decides it."""
    quoting = (name for name in ("message", "arguments", "defaults", "request") if name in detail)
    return detail | {name: masked(detail[name], secrets) for name in quoting}


def hide(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return text


def digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).hexdigest()


def request_digest(arguments: bytes) -> str:
    return arguments_digest(decode(arguments))


def arguments_digest(arguments: Any) -> str:
    """The same for the same JSON value, whatever the order of its keys."""
    return digest(exact.sorted_json(arguments))


def shown(value: Stored) -> Any:
    """The value as an operator sees it: itself, or a reference to its artifact."""
    reference = value.artifact or value.file
    return msgspec.to_builtins(reference) if reference else decode(value.json)
