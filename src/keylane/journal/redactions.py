"""What a run's guardrails have removed, and so must reach no model and no session.

A text is found again whatever its case and escapes, and a number however its digits are grouped.
It is not found inside a longer word or number, but a phone number may have its prefixes.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import structs

from keylane.journal.folding import Folded
from keylane.journal.values import decode, encode
from keylane.messages.attachments import is_text, text_file
from keylane.messages.conversations import File, Message, Request

# A step of this kind whose result is an object with `removed` has found those texts.
KIND = "guardrail"

# A word, or one character. A digit takes the separators that lie between it and the next.
_TOKEN = re.compile(r"([0-9])(?:[ ()./-]{1,3}(?=[0-9]))?|([A-Za-z]+|.)", re.DOTALL)
_SEPARATORS = str.maketrans("", "", " ()./-")
_DOTTED_ADDRESS = re.compile(r"\d{1,3}(\.\d{1,3}){3}")
_PHONE = "[PHONE_REDACTED]"
# A country's code, a trunk prefix, or both. With no + or 00, a number that stands apart is neither.
_DIALLED = re.compile(
    r"(?:(?:\(\+\d{1,3}\)|(?:\+ ?|(?<!\d)(?:00|011) ?)\d{1,3})[ ./-]{0,3}(?:\(0\) ?|\(?0?)"
    r"|(?<!\d)(?<!\d\.)(?:[18][ .-]?\(?|\(?0|[1-9]\d{0,2}0?)|[(+])\Z"
)
_MAX_DIALLED = 16
_MIN_REGROUPED = 7  # a shorter number in other groups is more likely another number
_FEW = 50  # so many texts are looked for one by one first, which is quicker where none occurs
_PIECE = 2000  # characters
_MAX_REMEMBERED = 1000


class _Sought(NamedTuple):
    tokens: int
    placeholder: str
    exact: str | None  # its only form, if its digits may not be regrouped


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    return (((found[1] or found[2]).lower(), found.start()) for found in _TOKEN.finditer(text))


def _squashed(text: str) -> str:
    return text.translate(_SEPARATORS).casefold()


class _Finder:
    """Aho and Corasick's automaton, over tokens: one pass, however many texts are sought."""

    def __init__(self, removed: dict[str, str]) -> None:
        texts = {Folded(text).text: placeholder for text, placeholder in removed.items()}
        self._probes = [_squashed(text) for text in texts] if len(texts) <= _FEW else [""]
        # No text that is sought goes across one of these.
        breaks = "".join(set(',"\n\0') - set("".join(texts)))
        self._piece = re.compile(f".{{1,{_PIECE}}}[^{breaks}]*" if breaks else ".+", re.DOTALL)
        self._next: list[dict[str, int]] = [{}]
        self._ends: dict[int, list[_Sought]] = {}
        for text, placeholder in texts.items():
            self._add(text, placeholder)
        self._back = [0] * len(self._next)
        waiting = deque(self._next[0].values())
        while waiting:
            state = waiting.popleft()
            if shorter := self._ends.get(self._back[state]):
                self._ends[state] = [*self._ends.get(state, ()), *shorter]
            for token, child in self._next[state].items():
                self._back[child] = self._follow(self._back[state], token)
                waiting.append(child)

    def _add(self, text: str, placeholder: str) -> None:
        state, tokens = 0, [token for token, _ in _tokens(text)]
        for token in tokens:
            state = self._next[state].setdefault(token, len(self._next))
            if state == len(self._next):
                self._next.append({})
        is_exact = len(_squashed(text)) < _MIN_REGROUPED or _DOTTED_ADDRESS.fullmatch(text)
        if tokens:
            sought = _Sought(len(tokens), placeholder, text.lower() if is_exact else None)
            self._ends.setdefault(state, []).append(sought)

    def _follow(self, state: int, token: str) -> int:
        while state and token not in self._next[state]:
            state = self._back[state]
        return self._next[state].get(token, 0)

    def spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        """With their placeholders, in order. Those that overlap are one."""
        for piece in self._piece.finditer(text):
            squashed, at = _squashed(piece[0]), piece.start()
            if any(probe in squashed for probe in self._probes):
                yield from ((at + start, at + end, it) for start, end, it in self._spans(piece[0]))

    def _spans(self, text: str) -> list[tuple[int, int, str]]:
        spans: list[tuple[int, int, str]] = []
        state, starts = 0, []
        for token, at in _tokens(text):
            starts.append(at)
            state, end = self._follow(state, token), at + (len(token) if token.isascii() else 1)
            if state not in self._ends or _within_number(text, end):
                continue
            for tokens, placeholder, exact in self._ends[state]:
                start = starts[-tokens]
                if placeholder == _PHONE:
                    start = _with_prefixes(text, start, end)
                if _within_number(text, start) or (exact and exact != text[start:end].lower()):
                    continue
                while spans and spans[-1][1] > start:
                    earlier = spans.pop()
                    if earlier[0] < start:
                        start, _, placeholder = earlier
                spans.append((start, end, placeholder))
                break
        return spans


def _with_prefixes(text: str, start: int, end: int) -> int:
    found = _DIALLED.search(text, max(start - _MAX_DIALLED, 0), start)
    start = found.start() if found else start
    number = text[start:end]
    in_brackets = number.startswith("(") and number.count("(") > number.count(")")
    return start + in_brackets


def _within_number(text: str, place: int) -> bool:
    return 0 < place < len(text) and text[place - 1 : place + 1].isdecimal()


def structure_of(text: str) -> Any:
    """The object or list of which the text is the JSON, if it is that."""
    try:
        return decode(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


class Redactions:
    def __init__(self) -> None:
        self.removed: dict[str, str] = {}  # each text, with its placeholder
        self._finder: _Finder | None = None
        self._remembered: dict[str, str] = {}  # each request repeats the earlier messages

    def add(self, removed: dict[str, str]) -> None:
        if not removed.items() <= self.removed.items():
            self.removed |= removed
            self._finder, self._remembered = None, {}

    def text(self, text: str) -> str:
        """JSON stays JSON."""
        if not self.removed:
            return text
        if (left := self._remembered.get(text)) is None:
            left = self._replaced(text)
            if left != text and (whole := structure_of(text)) and not structure_of(left):
                left = encode(self.value(whole), "the redacted text").decode()
            if len(self._remembered) < _MAX_REMEMBERED:
                self._remembered[text] = left
        return left

    def _replaced(self, text: str) -> str:
        self._finder = self._finder or _Finder(self.removed)
        folded, pieces, done = Folded(text), [], 0
        for start, end, placeholder in self._finder.spans(folded.text):
            pieces += [text[done : folded.origin(start)], placeholder]
            done = folded.origin(end)
        return "".join([*pieces, text[done:]])

    def value(self, value: Any) -> Any:
        """A JSON value of the same shape. A number that is removed becomes its placeholder."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(each) for each in value]
        if isinstance(value, dict):
            return dict(zip(self.keys(value), map(self.value, value.values()), strict=True))
        if type(value) in (int, float) and (left := self.text(str(value))) != str(value):
            return left
        return value

    def keys(self, fields: dict[str, Any]) -> Iterator[str]:
        """Those that would become equal are numbered."""
        taken, number = set(fields), 1
        for key in fields:
            name = left = self.text(key)
            while name != key and name in taken:
                name = f"{left} {(number := number + 1)}"
            taken.add(name)
            yield name

    def message(self, message: Message) -> Message:
        if not self.removed:
            return message
        calls = (structs.replace(it, arguments=self.text(it.arguments)) for it in message.calls)
        files = map(self._file, message.files)
        left = structs.replace(
            message, text=self.text(message.text), calls=tuple(calls), files=tuple(files)
        )
        # The provider's own form is signed, so it can only be left out.
        if left != message or (left.native and self.text(left.native) != left.native):
            return structs.replace(left, native=None)
        return message

    def _file(self, file: File) -> File:
        opened = text_file(file.data) if is_text(file.mime_type) else None
        if opened and (left := self.text(opened.text)) != opened.text:
            file = structs.replace(file, data=opened.data(left))
        return structs.replace(file, name=file.name and self.text(file.name))

    def request(self, request: Request) -> Request:
        if not self.removed:
            return request
        instructions = request.instructions and self.text(request.instructions)
        messages = [self.message(each) for each in request.messages]
        return structs.replace(request, instructions=instructions, messages=messages)
