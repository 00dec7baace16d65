"""What an outbound connector makes of a result: its record's key, value and headers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from keylane.formats.choice import reader_for, writer_for
from keylane.formats.codec import BadRecord, Reader, Unavailable, Writer
from keylane.formats.custom_call import TextHeaders
from keylane.formats.custom_decimals import UNTIDY
from keylane.formats.framing import KEY_HEADER
from keylane.formats.values import trimmed_decimals
from keylane.journal.value_types import TOO_MANY, Notes
from keylane.journal.values import MASK
from keylane.lanes.keys import DotPath, decode_exactly, key_text
from keylane.project.fields.connectors import WITH_SCHEMA, ConnectorSpec
from keylane.settings import Settings
from keylane.streams.handler import Headers

Encoded = tuple[bytes, TextHeaders]
EncodeMany = Callable[[Sequence[Encoded]], Sequence[Encoded | BadRecord | Unavailable]]


class Draft(NamedTuple):
    """A record before its connector has shaped it."""

    key: bytes | None
    value: bytes  # the result or its output, as JSON
    headers: TextHeaders
    key_schema: bytes | None = None  # the header without which a copied key cannot be read
    types: Notes = None  # of the value


class Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers

    @property
    def size(self) -> int:
        headers = sum(len(name.encode()) + len(text or b"") for name, text in self.headers)
        return len(self.key or b"") + len(self.value or b"") + headers


def is_plain(spec: ConnectorSpec) -> bool:
    """Whether it only copies results."""
    shaped = spec.value == "output" or spec.format != "json"
    return not (shaped or spec.key or spec.headers or spec.encode)


class Shape:
    """One connector's way of writing. It may block, on the registry or on a codec."""

    def __init__(self, settings: Settings, spec: ConnectorSpec, encode: EncodeMany | None) -> None:
        self.spec = spec
        self.plain = is_plain(spec)
        self._settings = settings
        self._encode = encode
        self._key = DotPath(spec.key) if spec.key else None
        self._texts = {name: each for name, each in spec.headers.items() if isinstance(each, str)}
        self._paths = {
            name: DotPath(each.path)
            for name, each in spec.headers.items()
            if not isinstance(each, str)
        }

    def afresh(self) -> "Shape":
        """One that has yet to ask for its schemas."""
        return Shape(self._settings, self.spec, self._encode)

    def records(self, drafts: Sequence[Draft]) -> list[Record | BadRecord | Unavailable]:
        """One for each. From the first `Unavailable` on, all are that."""
        made: list[Draft | BadRecord | Unavailable] = []
        for draft in drafts:
            try:
                made.append(self._shaped(draft))
            except BadRecord as fault:
                made.append(fault)
            except Unavailable as outage:
                made += [outage] * (len(drafts) - len(made))
                break
        if self._encode:
            left = {place: each for place, each in enumerate(made) if isinstance(each, Draft)}
            answers = self._encode([(each.value, each.headers) for each in left.values()])
            for (place, draft), answer in zip(left.items(), answers, strict=True):
                if isinstance(answer, tuple):
                    made[place] = draft._replace(value=answer[0], headers=answer[1])
                else:
                    made[place] = answer
        return [_record(each) if isinstance(each, Draft) else each for each in made]

    def _shaped(self, draft: Draft) -> Draft:
        whole = decode_exactly(draft.value) if self._key or self._paths else None
        if self._key:
            types = TOO_MANY if draft.types == TOO_MANY else self._key.find(draft.types)
            key = self._key_of(self._as_written(self._key, whole, draft), types)
            draft = draft._replace(key=key, key_schema=None)
        headers = draft.headers | self._texts
        for name, path in self._paths.items():
            if (found := path.find(whole)) is not None:
                headers[name] = key_text(found)
        return draft._replace(value=self._write(draft), headers=headers)

    def _write(self, draft: Draft) -> bytes:
        spec = self.spec
        try:
            return self._value_writer.write(draft.value, draft.types)
        except BadRecord as fault:
            raise BadRecord(
                f"the {spec.value} cannot be written as {spec.format}: {fault}"
            ) from None

    def _as_written(self, path: DotPath, whole: Any, draft: Draft) -> Any:
        """A run's `Decimal` is text by now. Only the schema can tell that 42.00 is the key 42."""
        found = path.find(whole)
        if self.spec.format not in WITH_SCHEMA or not UNTIDY.search(_sorted_json(found)):
            return found
        written = self._write(draft)
        with trimmed_decimals():
            read = self._value_reader.read(written, [])
        return _with_numbers_of(path.find(decode_exactly(read)), found)

    def _key_of(self, found: Any, types: Notes) -> bytes:
        spec = self.spec
        if found is None:
            raise BadRecord(f"the {spec.value} has nothing at {spec.key}, the connector's `key`")
        if MASK in (text := key_text(found)):
            raise BadRecord(f"the key at {spec.key} holds a secret, which is masked")
        if spec.key_format in (None, "text"):
            return text.encode()
        try:
            return self._key_writer.write(_sorted_json(found), types)
        except BadRecord as fault:
            raise BadRecord(f"the key cannot be written as {spec.key_format}: {fault}") from None

    @cached_property
    def _value_writer(self) -> Writer:
        subject = self.spec.subject or f"{self.spec.config.topic}-value"
        return writer_for(self._settings, self.spec.format, subject, message=self.spec.message)

    @cached_property
    def _value_reader(self) -> Reader:
        return reader_for(self._settings, self.spec.format)

    @cached_property
    def _key_writer(self) -> Writer:
        subject = f"{self.spec.config.topic}-key"
        return writer_for(self._settings, self.spec.key_format or "text", subject, is_key=True)


# A partition is chosen by a key's bytes, so the order of its fields must not change them.
_sorted_json = msgspec.json.Encoder(order="sorted").encode


def _with_numbers_of(read: Any, given: Any) -> Any:
    """Nothing else is taken from what was read, such as a default: other keys would lack it."""
    if type(given) is dict and type(read) is dict:
        return {name: _with_numbers_of(read.get(name), each) for name, each in given.items()}
    if type(given) is list and type(read) is list:
        return [*map(_with_numbers_of, read, given)]
    return read if read is not None and UNTIDY.fullmatch(_sorted_json(given)) else given


def _record(draft: Draft) -> Record:
    headers = [(n, None if text is None else text.encode()) for n, text in draft.headers.items()]
    if draft.key_schema:
        headers.append((KEY_HEADER, draft.key_schema))
    return Record(draft.key, draft.value, headers)
