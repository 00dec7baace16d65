"""How each agent names a person: by its `subject`, or else by its keys."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Raw

from keylane.errors import UsageError
from keylane.lanes.keys import DotPath, decimal_key_text, decode_exactly, key_text, lane_id
from keylane.operations.queries import from_text, rows_of
from keylane.project.annotations import ORIGIN
from keylane.project.renames import Names
from keylane.router.decoding import carried
from keylane.store.database import Database
from keylane.store.renames import read_names
from keylane.streams.handler import Headers

Side = Literal["key", "session"]
SIDES: tuple[Side, ...] = "key", "session"
IsDecimal = Callable[[str], bool]  # whether text such as "42.00", at this path, is a decimal


@dataclass(frozen=True)
class Naming:
    agent: str  # its latest name
    names: tuple[str, ...]
    original: str
    known: bool = False  # a deployment still says what it is
    converses: bool = True  # its runs may open sessions
    subject: str | None = None
    key: str | None = None
    session_key: str | None = None
    scope: str | None = None

    @property
    def session_path(self) -> str | None:
        root, _, path = (self.session_key or "").partition(".")
        return path if root == "input" else None

    @property
    def paths(self) -> list[str]:
        """Where a payload names the person."""
        found = [self.subject] if self.subject else [self.key, self.session_path]
        return list(dict.fromkeys(filter(None, found)))

    @property
    def keys_sessions_by_person(self) -> bool:
        """Conversation 42 is not customer 42."""
        return not self.subject or self.subject == self.session_path

    @property
    def has_other_sessions(self) -> bool:
        """Whether a run may open a session whose key is not that of its lane."""
        return self.converses and not (self.key and self.key == self.session_path)

    @property
    def has_two_keys(self) -> bool:
        return bool(not self.subject and self.key and self.has_other_sessions)

    def matched_by(self, by_key: bool, by_session: bool) -> str:
        if self.subject:
            return f"subject {self.subject}"
        key, session = f"key {self.key or ''}", f"session key {self.session_key or ''}"
        keys = [key] * by_key + [session] * by_session
        return ", ".join(each.strip() for each in keys or [key])

    def only(self, side: "Side") -> "Naming":
        """As if it had just that one of its keys."""
        return replace(self, session_key=None) if side == "key" else replace(self, key=None)

    def digests(self, spellings: frozenset[str]) -> list[str]:
        """The lanes that these would be, as keys."""
        return [lane_id(name, each) for name in self.names for each in spellings]

    def people_in(self, payload: bytes | Raw, is_decimal: IsDecimal) -> Iterator[str]:
        """A decimal comes as a key spells it, and then as the payload does."""
        value = decode_exactly(bytes(payload)) if self.paths else None
        for path in self.paths:
            if (found := DotPath(path).find(value)) is not None:
                if is_decimal(path):
                    yield decimal_key_text(found)
                yield key_text(found)


class Namings:
    def __init__(self, db: Database) -> None:
        self._names: Names = read_names(db)
        self._by_original: dict[str, Naming] = {}
        for agent, definition in rows_of(db, "latest_definitions"):  # the latest name comes last
            self._add(agent, from_text(definition))

    def _add(self, agent: str, definition: dict[str, Any]) -> Naming:
        original, kind = self._names.original(agent), definition.get("type")
        session = (kind == "llm" and definition.get("session")) or {}  # others only tolerate one
        self._by_original[original] = naming = Naming(
            agent=agent,
            names=(agent, *self._names.others(agent)),
            original=original,
            known=bool(definition),
            converses=kind not in ("tool", "workflow"),
            subject=definition.get("subject"),
            key=(definition.get("concurrency") or {}).get("key"),
            session_key=session.get("key"),
            scope=session.get("scope"),
        )
        return naming

    def of(self, name: str) -> Naming:
        """By any name that the agent has had. One that is long gone has only its lanes to go by."""
        return self._by_original.get(self._names.original(name)) or self._add(name, {})

    def only(self, side: Side) -> "Namings":
        narrowed = copy(self)
        narrowed._by_original = {name: it.only(side) for name, it in self._by_original.items()}
        return narrowed

    def all(self) -> list[Naming]:
        return sorted(self._by_original.values(), key=lambda each: each.agent)


def decimals_in(headers: Headers) -> IsDecimal:
    """Of a dead letter or its replay, which tells only whether a format has read it."""
    decoded = carried(headers)
    return lambda path: bool(
        decoded.key and path.startswith(f"{ORIGIN}.key")
        if path.startswith(ORIGIN)
        else decoded.value
    )


def spellings_of(value: str) -> frozenset[str]:
    """A pasted value often brings a space along. A key may really have one, too."""
    if not value.strip():
        raise UsageError("The key is empty.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError("The key holds a character that is not valid Unicode.") from None
    return frozenset({value, value.strip()})
