"""The exact form of a value that JSON alone would change: JSON with each type's name beside it.

A part that is not plain JSON is an object whose `$` field says how to read it. This is a stored
format. Objects are rebuilt from their fields, so no validator, alias or serializer runs twice.
"""

import base64
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from datetime import datetime, time, timedelta, timezone
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from pydantic import ConfigDict, NameEmail, Secret, SecretBytes, SecretStr, TypeAdapter

from keylane.journal import objects
from keylane.journal.objects import Refused

TAG = "$"
SECRETS = (SecretStr, SecretBytes, Secret)
_SCALARS = frozenset((str, int, bool, type(None)))
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BASES: tuple[type, ...] = (str, int, float, bytes, list, dict, tuple, set, frozenset)
# Classes that are made from these arguments, where pydantic's JSON for them would lose something.
_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    timedelta: lambda span: (span.days, span.seconds, span.microseconds),
    timezone: lambda zone: zone.__getinitargs__(),
    complex: lambda number: (number.real, number.imag),
    range: lambda numbers: (numbers.start, numbers.stop, numbers.step),
    deque: lambda items: (list(items), items.maxlen),
    NameEmail: lambda address: (address.name, address.email),
    bytearray: lambda data: (bytes(data),),
}
sorted_json = msgspec.json.Encoder(order="sorted").encode


class NotingDict(dict[Any, Any]):
    """It notes what `setdefault` began each key with. It is stored as a plain dict."""

    def __init__(self, *given: Any, **more: Any) -> None:
        super().__init__(*given, **more)
        self.defaults: dict[Any, Any] = {}

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self and isinstance(default, list | dict | set | deque) and not default:
            self.defaults[key] = copy(default)
        return super().setdefault(key, default)


def is_plain(value: Any) -> bool:
    """Whether JSON keeps it as it is."""
    kind = type(value)
    if kind is dict:
        for name, each in value.items():
            if type(name) is not str or not (type(each) in _SCALARS or is_plain(each)):
                return False
        return True
    if kind is list:
        return _SCALARS.issuperset(map(type, value)) or all(map(is_plain, value))
    return kind in _SCALARS or (kind is float and math.isfinite(value))


def to_exact(value: Any) -> Any:
    """Raises `Refused`."""
    kind = type(value)
    if kind in _SCALARS or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [_at(index, each) for index, each in enumerate(value)]
    if kind is dict and TAG not in value and all(type(name) is str for name in value):
        return {name: _at(name, each) for name, each in value.items()}
    if kind is NotingDict:
        return to_exact(dict(value))
    tag, content = _tagged(value, kind)
    return {TAG: tag, **content}


def _at(place: object, value: Any) -> Any:
    try:
        return to_exact(value)
    except Refused as refusal:
        refusal.path.insert(0, place)
        raise


def _pairs(mapping: Any) -> list[list[Any]]:
    return [[to_exact(name), _at(name, each)] for name, each in mapping.items()]


def _tagged(value: Any, kind: type) -> tuple[str, dict[str, Any]]:
    if kind is dict:
        return "dict", {"pairs": _pairs(value)}
    if kind in _COLLECTIONS.values():
        items = to_exact(list(value))
        return kind.__name__, {"items": items if kind is tuple else sorted(items, key=sorted_json)}
    if kind is float:
        return "float", {"text": repr(value)}
    if kind is bytes:
        return "bytes", {"text": base64.b64encode(value).decode()}
    if kind in (datetime, time):
        text = value.replace(tzinfo=None).isoformat()
        return kind.__name__, {"text": text, "zone": to_exact(_zone(value)), "fold": value.fold}
    if kind is re.Pattern:
        return "pattern", {"text": to_exact(value.pattern), "flags": value.flags}
    if kind is SimpleNamespace:
        return "namespace", {"pairs": _pairs(vars(value))}
    if kind is defaultdict:
        factory = value.default_factory and objects.name_of(value.default_factory)
        return "defaultdict", {"factory": factory, "pairs": _pairs(value)}
    if isinstance(value, SECRETS):
        return "secret", {"class": objects.name_of(kind), "of": to_exact(value.get_secret_value())}
    if objects.has_fields(kind):
        return "object", {"class": objects.name_of(kind), **objects.parts(value, to_exact)}
    return _whole(value, kind)


def _zone(moment: datetime | time) -> Any:
    """Another library's time zone becomes its offset at that moment."""
    zone, offset = moment.tzinfo, moment.utcoffset()
    if type(zone) is timezone or (type(zone) is ZoneInfo and zone.key):
        return zone
    return None if offset is None else timezone(offset)


def _whole(value: Any, kind: type) -> tuple[str, dict[str, Any]]:
    """A value that its class makes in one go. It is made once here, to see that it comes back."""
    if kind in _ARGUMENTS:
        return "made", {"class": objects.name_of(kind), "of": to_exact([*_ARGUMENTS[kind](value)])}
    if way := _way_to_make(value, kind):
        tag, content = way
        with suppress(Exception):  # a class may refuse in any way
            back = _make(tag, kind, from_exact(content))
            equal = repr(back) == repr(value) or back == value
            if type(back) is kind and equal and (tag != "made" or _state(back) == _state(value)):
                return tag, {"class": objects.name_of(kind), "of": content}
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    remedy = "Make a list of it" if isinstance(value, Iterator) else objects.USE_VALUES
    raise Refused(f"a value of type {name} cannot be rebuilt from a record. {remedy}")


def _state(value: Any) -> Any:
    return getattr(value, "__dict__", None)


def _way_to_make(value: Any, kind: type) -> tuple[str, Any] | None:
    if isinstance(value, Enum):
        return "made", [to_exact(value.value)]
    if isinstance(value, PurePath):
        return "made", [str(value)]
    if base := next((each for each in _BASES if isinstance(value, each)), None):
        return "made", [to_exact(base(value))]
    if adapter := _adapter(kind):
        with suppress(Exception):  # from the class's own serializer
            return "pydantic", to_exact(adapter.dump_python(value, mode="json", warnings=False))
    return None


@lru_cache(maxsize=1024)
def _adapter(kind: type) -> TypeAdapter[Any] | None:
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=True))
    except Exception:  # pydantic does not know it
        return None


def _make(tag: str, kind: type, content: Any) -> Any:
    if tag == "pydantic" and (adapter := _adapter(kind)):
        return adapter.validate_python(content)
    if tag == "made" and (kind in _ARGUMENTS or issubclass(kind, (Enum, PurePath, *_BASES))):
        return kind(*content)
    if tag == "secret" and issubclass(kind, SECRETS):
        return kind(content)
    raise TypeError("it is another kind of class now")


def from_exact(tree: Any, misfits: list[str] | None = None) -> Any:
    """What no longer fits its class comes as its content, and `misfits` is told why.

    Without that list, it raises `Refused`.
    """
    if type(tree) is list:
        return [from_exact(each, misfits) for each in tree]
    if type(tree) is not dict:
        return tree
    parts = {name: from_exact(each, misfits) for name, each in tree.items()}
    if (tag := tree.get(TAG)) is None:
        return parts
    try:
        return _untagged(tag, parts)
    except Exception as error:
        name = objects.short_name(parts.get("class") or parts.get("factory") or tag)
        cause = f"a {name} cannot be rebuilt: {error}"
        if misfits is None:
            raise Refused(f"{cause}. {objects.USE_VALUES}") from None
        misfits.append(cause)
        if tag == "object":
            return parts["fields"]
        return parts["of"][0] if tag == "made" else parts.get("of")


def _untagged(tag: str, parts: dict[str, Any]) -> Any:
    match tag:
        case "tuple" | "set" | "frozenset":
            return _COLLECTIONS[tag](parts["items"])
        case "dict":
            return dict(parts["pairs"])
        case "float":
            return float(parts["text"])
        case "bytes":
            return base64.b64decode(parts["text"])
        case "datetime" | "time":
            naive = (datetime if tag == "datetime" else time).fromisoformat(parts["text"])
            return naive.replace(tzinfo=parts["zone"], fold=parts["fold"])
        case "pattern":
            return re.compile(parts["text"], parts["flags"])
        case "namespace":
            return SimpleNamespace(**dict(parts["pairs"]))
        case "defaultdict":
            factory = parts["factory"] and objects.class_named(parts["factory"])
            return defaultdict(factory, parts["pairs"])
        case "object":
            return objects.rebuild(objects.class_named(parts["class"]), parts)
    return _make(tag, objects.class_named(parts["class"]), parts["of"])


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """The tagged parts."""
    pending = [tree]
    while pending:
        if type(node := pending.pop()) is list:
            pending += node
        elif type(node) is dict:
            pending += node.values()
            if TAG in node:
                yield node


def secrets_in(tree: Any) -> set[str]:
    found = (from_exact(node["of"], []) for node in _nodes(tree) if node[TAG] == "secret")
    texts = (each.decode(errors="replace") if type(each) is bytes else str(each) for each in found)
    return set(filter(None, texts))


def private_in(tree: Any) -> list[Any]:
    """The private attributes of its models. A replay need not repeat them."""
    return [node["private"] for node in _nodes(tree) if node.get("private")] if tree else []


def defaults_in(tree: Any) -> tuple[str, ...]:
    """The fields that have their default value, as `Class.field`."""
    found = (node for node in _nodes(tree) if node[TAG] == "object")
    return tuple(sorted({_field(node, name) for node in found for name in node["defaults"]}))


def _field(node: dict[str, Any], name: str) -> str:
    return f"{objects.short_name(node['class'])}.{name}"


def essence(tree: Any, added: frozenset[str] = frozenset()) -> Any:
    """What two values share if they are the same, wherever their classes are defined.

    The `added` fields are left out where they have their default.
    """
    if type(tree) is list:
        return [essence(each, added) for each in tree]
    if type(tree) is not dict:
        return tree
    if tree.get(TAG) == "object":
        left_out = [name for name in tree["defaults"] if _field(tree, name) in added]
        fields = {name: each for name, each in tree["fields"].items() if name not in left_out}
        extra = tree.get("extra") or None
        tree = {TAG: "object", "class": tree["class"], "fields": fields, "extra": extra}
    kept = {name: essence(each, added) for name, each in tree.items()}
    if TAG in kept and "class" in kept:
        kept["class"] = objects.short_name(tree["class"])
    if TAG in kept and "pairs" in kept:
        kept["pairs"].sort(key=sorted_json)
    if kept.get(TAG) in ("set", "frozenset"):
        kept["items"].sort(key=sorted_json)
    return kept
