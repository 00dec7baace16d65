"""What a guardrail checks: a payload or a response, less the files that are not text."""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

from keylane.journal.collected import repeated
from keylane.journal.redactions import Redactions, structure_of
from keylane.journal.values import encode
from keylane.messages.attachments import attachment, is_text, text_file
from keylane.project.annotations import EVENTS, ORIGIN

_FILE_LISTS = ("files", "parts")
# Where a list's files are attached: in a payload, and in an LLM agent's content.
_IN_PAYLOAD, _IN_CONTENT = {("files",)}, {("parts",), ("parts", "", "files")}
_MAX_WORD = 200  # longer Base64 is no number or key that someone typed
_MAX_LABEL = 40


class Subject:
    def __init__(
        self, value: Any, kafka: Any, is_content: bool = False, origins: Sequence[Any] = ()
    ) -> None:
        """`value` is JSON. Its `_kafka` is passed over only if it is `kafka`, the event's own.

        `origins` has the same for each event of a run that collects. Those are checked under
        `_events`, and the newest only there.
        """
        self.value = value
        self._attached = _IN_CONTENT if is_content else _IN_PAYLOAD
        self._has_kafka = bool(kafka) and isinstance(value, dict) and value.get(ORIGIN) == kafka
        self._events: list[Subject] = []
        events = value.get(EVENTS) if origins and isinstance(value, dict) else None
        if isinstance(events, list) and all(isinstance(each, dict) for each in events):
            self._events = [*map(Subject, events, chain(origins, repeat(None)))]

    @cached_property
    def _repeated(self) -> set[str]:
        return repeated(self.value, self._events[-1].value) if self._events else set()

    @cached_property
    def _own(self) -> Any:
        """What is checked of it apart from its events."""
        value, passed = self.value, set(self._repeated)
        passed.update([ORIGIN] * self._has_kafka, [EVENTS] * bool(self._events))
        if passed:
            value = {name: each for name, each in value.items() if name not in passed}
        return _readable(value, self._attached)

    @cached_property
    def _checked(self) -> Any:
        if not self._events:
            return self._own
        return self._own | {EVENTS: [each._checked for each in self._events]}

    @property
    def text(self) -> str:
        value = self._checked
        return value if isinstance(value, str) else encode(value, "the content").decode()

    def fields(self) -> Iterator[tuple[str, str]]:
        """Each key, text and number, after the keys that it is under."""
        return _fields(self._checked, ())

    def redacted(self, redactions: Redactions) -> Any:
        value = _restored(self._own, redactions.value(self._own), self.value)
        if self._events:
            events = [each.redacted(redactions) for each in self._events]
            newest = {name: each for name, each in self.value.items() if name in self._repeated}
            newest = Subject(newest, self._has_kafka and self.value[ORIGIN]).redacted(redactions)
            value = newest | value | {EVENTS: events}
        return value | {ORIGIN: self.value[ORIGIN]} if self._has_kafka else value


class _EitherWay(list[str]):
    """Data as it is written, and the text that it would be as Base64."""


def _opened(entry: Any, attached: bool) -> Any:
    """A text file has its text as its data, and any other file has none.

    An entry that is not attached reaches a model as it is written, so that is checked too.
    """
    data = isinstance(entry, dict) and "mime_type" in entry and entry.get("data")
    if not isinstance(data, str):
        return entry
    is_file = attachment(entry) is not None
    if not is_text(str(entry["mime_type"])):
        return entry | {"data": ""} if is_file and (attached or len(data) > _MAX_WORD) else entry
    if not (file := text_file(data)):
        return entry
    return entry | {"data": file.text if is_file and attached else _EitherWay([data, file.text])}


def _readable(value: Any, attached: Container[object], keys: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {name: _readable(each, attached, (*keys[-3:], name)) for name, each in value.items()}
    if type(value) is not list:
        return value
    if keys and keys[-1] in _FILE_LISTS:
        value = [_opened(each, keys in attached) for each in value]
    return [_readable(each, attached, (*keys[-3:], "")) for each in value]


def _restored(checked: Any, redacted: Any, whole: Any) -> Any:
    """`redacted`, with its files in Base64 again. Redaction keeps the order of keys."""
    if isinstance(checked, dict):
        pairs = zip(checked, redacted, strict=True)
        return {new: _restored(checked[old], redacted[new], whole[old]) for old, new in pairs}
    if isinstance(checked, _EitherWay):
        return redacted[0] if redacted[1] == checked[1] else _restored("", redacted[1], whole)
    if isinstance(checked, list):
        return [_restored(*each) for each in zip(checked, redacted, whole, strict=True)]
    if redacted == checked:
        return whole
    file = text_file(whole) if isinstance(whole, str) and whole != checked else None
    return file.data(redacted) if file else redacted


def _fields(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    waiting = [(value, keys)]  # not recursive: each level would hand on every field below it
    while waiting:
        value, keys = waiting.pop()
        if isinstance(value, dict):
            for name, each in reversed(value.items()):
                label = name if len(name) <= _MAX_LABEL else ""
                waiting += [(each, (*keys[-1:], label)), (name, keys[-1:])]
        elif isinstance(value, list):
            waiting += [(each, keys) for each in reversed(value)]
        elif value is not None and not isinstance(value, bool):
            yield " ".join(keys), str(value)
            if isinstance(value, str) and (inner := structure_of(value)):
                waiting.append((inner, keys))
