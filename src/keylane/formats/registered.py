"""What the formats of the schema registry share: finding a record's schema, and keeping it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from keylane.formats import values
from keylane.formats.codec import BadRecord, Unavailable
from keylane.formats.framing import SchemaId, frame, unframe
from keylane.formats.registry import Fetched, Registry, Unwritable
from keylane.formats.typed import Typed, with_types
from keylane.journal.value_types import TOO_MANY, Notes
from keylane.streams.handler import Headers

MAX_SCHEMAS = 1000
MAX_REFUSALS = 10_000
# An id that was unknown may be given out later.
REFUSAL_SECONDS = 10
# What `ready` has promised holds for this long, even if it expires meanwhile.
PROMISE_SECONDS = 10
# While the registry is away, a writer goes on with the schema that it has, and asks this often.
RETRY_SECONDS = 10


class Schema(Protocol):
    def read(self, body: bytes) -> bytes:
        """What follows the schema's id, as JSON. Raises `BadRecord`."""

    def write(self, value: Any) -> bytes:
        """The reverse, from a value of `values.decode`. Raises `Misfit`."""


S = TypeVar("S", bound=Schema)
T = TypeVar("T")


@dataclass
class _Expiring(Generic[T]):
    content: T
    expires: float
    promised: float = 0

    def promise(self) -> bool:
        now = monotonic()
        self.promised = now + PROMISE_SECONDS if now < self.expires else 0
        return now < self.expires

    def holds(self) -> bool:
        return monotonic() < max(self.expires, self.promised)


def _build(kind: Callable[[Fetched], S], fetched: Fetched, schema_id: SchemaId) -> S:
    try:
        return kind(fetched)
    except Unavailable:
        raise
    except Exception as error:  # each library refuses a schema in ways of its own
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise Unavailable(f"the registry's schema {schema_id} cannot be used: {cause}") from None


class RegisteredReader(Generic[S]):
    """Reads each record with the schema that wrote it."""

    def __init__(
        self, registry: Registry, format: str, kind: Callable[[Fetched], S], is_key: bool
    ) -> None:
        self._registry = registry
        self._format = format
        self._kind = kind
        self._is_key = is_key
        self._schemas: dict[SchemaId, S] = {}
        self._refusals: dict[SchemaId, _Expiring[str]] = {}
        self._changing = threading.Lock()

    def ready(self, data: bytes, headers: Headers) -> bool:
        try:
            schema_id, _ = unframe(data, headers, self._is_key)
        except BadRecord:
            return True
        if schema_id in self._schemas:
            return True
        refusal = self._refusals.get(schema_id)
        return refusal is not None and refusal.promise()

    def read(self, data: bytes, headers: Headers) -> bytes:
        schema_id, body = unframe(data, headers, self._is_key)
        schema = self._schemas.get(schema_id) or self._fetch(schema_id)
        try:
            return schema.read(body)
        except BadRecord as error:
            raise BadRecord(f"{error} ({self._format}, schema {schema_id})") from None

    def schema(self, data: bytes, headers: Headers) -> S:
        """The schema that wrote a record. It raises as `read` does."""
        schema_id, _ = unframe(data, headers, self._is_key)
        return self._schemas.get(schema_id) or self._fetch(schema_id)

    def _fetch(self, schema_id: SchemaId) -> S:
        if (refusal := self._refusals.get(schema_id)) and refusal.holds():
            raise BadRecord(refusal.content)
        try:
            fetched = self._registry.writers_schema(schema_id, self._format)
        except BadRecord as error:
            refusal = _Expiring(str(error), monotonic() + REFUSAL_SECONDS)
            self._keep(self._refusals, schema_id, refusal, MAX_REFUSALS)
            raise
        schema = _build(self._kind, fetched, schema_id)
        self._keep(self._schemas, schema_id, schema, MAX_SCHEMAS)
        return schema

    def _keep(self, cache: dict[SchemaId, T], schema_id: SchemaId, entry: T, most: int) -> None:
        with self._changing:
            if schema_id not in cache and len(cache) >= most:
                del cache[next(iter(cache))]
            cache[schema_id] = entry


class RegisteredWriter:
    """Writes with the latest schema of a subject."""

    def __init__(
        self,
        registry: Registry,
        format: str,
        kind: Callable[[Fetched], Schema],
        subject: str,
        is_key: bool,
    ) -> None:
        self._registry = registry
        self._format = format
        self._kind = kind
        self._subject = subject
        self._is_key = is_key
        self._latest: _Expiring[tuple[int, Schema]] | None = None

    def ready(self) -> bool:
        return self._latest is not None and self._latest.promise()

    def write(self, value: bytes, types: Notes = None) -> bytes:
        latest = self._latest
        schema_id, schema = latest.content if latest and latest.holds() else self._refresh()
        decoded = values.decode(value)
        if types and self._format != "json-schema":
            if types == TOO_MANY:
                raise BadRecord(
                    "it holds too many enums and bytes to keep their types: return names and base64"
                )
            decoded = with_types(decoded, types)
        try:
            return frame(schema_id) + self._written(schema, decoded)
        except values.Misfit as misfit:
            raise BadRecord(f"{misfit} (subject {self._subject}, schema {schema_id})") from None

    def _written(self, schema: Schema, value: Any) -> bytes:
        try:
            return schema.write(value)
        except values.Misfit:
            key = value.value if type(value) is Typed else value
            if self._is_key and type(key) is int:  # 42 and "42" are one key
                return schema.write(str(key))
            raise

    def _refresh(self) -> tuple[int, Schema]:
        known = self._latest.content if self._latest else None
        try:
            schema_id, fetched = self._registry.latest(self._subject, self._format)
        except Unavailable as error:
            if known is None or isinstance(error, Unwritable):
                self._latest = None
                raise
            seconds: float = RETRY_SECONDS
        else:
            if known is None or known[0] != schema_id:
                known = schema_id, _build(self._kind, fetched, schema_id)
            seconds = max(1, self._registry.refresh_seconds)
        self._latest = _Expiring(known, monotonic() + seconds)
        return known
