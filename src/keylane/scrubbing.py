"""Takes secrets out of text that explains something: an error, a log line, a reason.

Payloads, arguments and results are users' data, and never pass through here. A secret is found in
two ways: by its value, if a variable holds it, and by its place, as with the password in any URL.
"""

import base64
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TextIO
from urllib.parse import unquote

HIDDEN = "[secret]"

# A shorter value, or one of these, occurs in ordinary text. It is hidden only by its place.
MIN_SECRET_LENGTH = 8
_COMMON = re.compile(
    "password|postgres(ql)?|rabbitmq|minioadmin|changeme|localhost|production|development"
    "|(dis|en)abled|required|optional|undefined|placeholder",
    re.IGNORECASE,
)
# A longer value is nobody's word, whatever it is made of.
_MAX_WORD_LENGTH = 20

_SECRET_NAME = re.compile(
    "TOKEN(?!S|IZER)|SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|WEBHOOK"
    "|(API|ACCESS|PRIVATE)_?KEY|_(PASS|PWD|PAT|PEM)$",
    re.IGNORECASE,
)
# As often a setting, such as SORT_KEY=customer_id, so the value decides.
_MAYBE_SECRET_NAME = re.compile("(KEYS?|TOKENS|AUTH|AUTHORIZATION)$", re.IGNORECASE)
_ABOUT_A_SECRET = re.compile(
    "(?<!WEBHOOK)_(UR[LI]|ENDPOINT)$|_(FILE|PATH|DIR|LOCATION|HOST|NAME|TYPE|HEADER|TTL|SECONDS)$",
    re.IGNORECASE,
)
_EXPORTER_HEADERS = re.compile(r"OTEL_\w+_HEADERS")
_WORDS = re.compile("[A-Za-z_.-]+")

# Every repeat has a bound, or cannot fail once begun, so that no text makes a search slow.
_PLACES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s/:\"\[]{0,200}:(?P<secret>[^\s/\"]{1,500})@",
        r"://(?P<secret>[\w%-]{20,500})@",  # a token in place of a user
        r"[?&](?:[\w-]{0,30}(?:api[_-]?key|token|secret|signature)|sig)=(?P<secret>[\w%+/=.~-]{8,})",
        r"(?:password|passwd|accountkey|accesskey)=(?P<secret>[^\s\"'\\&;,)]+)",
        r"(?:password|passwd)(?:=|['\"]: ?)b?(['\"])(?P<secret>[^\n]{1,200}?)(?<!\\)\1",
        r"authorization['\"]?(?:[:=,] ?b?['\"]?)(?:bearer|basic) (?P<secret>[\w%+/=.~-]{8,})",
    )
]
_MARKER = r"\[[A-Za-z_]\w{0,99}\]"
_STAND_IN = re.compile(rf"{_MARKER}|password|None|\.\.\.|\*+")

Variables = frozenset[tuple[str, str]]

_remembered: Variables = frozenset()
_declared: frozenset[str] = frozenset()


def remember(variables: Mapping[str, str]) -> None:
    """Look for secrets in these too, besides the process's own variables at the time."""
    global _remembered
    _remembered |= frozenset(variables.items())


def declare(names: Iterable[str]) -> None:
    """The variables with these names are secrets, whatever they are called."""
    global _declared
    _declared |= frozenset(names)


def scrub(text: str) -> str:
    """The text with `[NAME]` for a variable's secret, and `[secret]` for any other."""
    return text if len(text) < MIN_SECRET_LENGTH else scrubber()(text)


def scrubber() -> Callable[[str], str]:
    """`scrub` for several texts at once: reading the variables costs more than a short search."""
    # A tool may set or remove a variable at any time, from any thread.
    current = frozenset((name, os.environ.get(name, "")) for name in os.environ)
    return _scrubber(current, _remembered, _declared)


# Each takes further secrets out of what is printed: those of the run whose code prints it.
print_filters: list[Callable[[str], str]] = []


class ScrubbedStream:
    """Stands in for standard output or error, for whatever is printed rather than logged."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = unscrubbed(stream)

    def write(self, text: str) -> int:
        # Libraries tell a text stream from a binary one by whether it refuses bytes.
        shown = text
        for hide in (*print_filters, scrub) if isinstance(text, str) else ():
            shown = hide(shown)
        self._stream.write(shown)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def unscrubbed(stream: TextIO) -> TextIO:
    return stream._stream if isinstance(stream, ScrubbedStream) else stream


def _hide(found: re.Match[str]) -> str:
    if _STAND_IN.fullmatch(found["secret"]):
        return found[0]
    start, end = (position - found.start() for position in found.span("secret"))
    return found[0][:start] + HIDDEN + found[0][end:]


@lru_cache(maxsize=1)
def _scrubber(
    current: Variables, remembered: Variables, declared: frozenset[str]
) -> Callable[[str], str]:
    names = {
        secret: name
        for name, value in sorted(current | remembered, reverse=True)
        for secret in _secrets_in(name, value.strip(), name in declared)
        if len(secret) >= MIN_SECRET_LENGTH and not _COMMON.fullmatch(secret)
    }
    secrets = sorted(names, key=len, reverse=True)  # one may begin with another
    markers = sorted({f"[{name}]" for name in names.values()} | {HIDDEN})
    # An empty group says which one matched. Markers match too, so that scrubbing twice is safe.
    choices = [*(f"{_spellings(secret)}()" for secret in secrets), *map(re.escape, markers)]
    known = re.compile("|".join(choices))

    def marker(found: re.Match[str]) -> str:
        return f"[{names[secrets[found.lastindex - 1]]}]" if found.lastindex else found[0]

    def without_secrets(text: str) -> str:
        text = known.sub(marker, text)
        for place in _PLACES:
            text = place.sub(_hide, text)
        return text

    return without_secrets


def _secrets_in(name: str, value: str, declared: bool) -> Iterator[str]:
    if declared or is_secret(name, value):
        yield value
        # A key of several lines, a list of keys or a document may be quoted in part.
        parts = re.split(r"[\s,\"]+|\\n", value)
        yield from (part for part in parts if len(part) > _MAX_WORD_LENGTH and "://" not in part)
    for header in value.split(",") if _EXPORTER_HEADERS.fullmatch(name) else ():
        given = header.split("=", 1)[-1].strip()  # as in `Authorization=Bearer%20...`
        yield from (header.strip(), given, unquote(given), unquote(given).rpartition(" ")[2])
    places = [found["secret"] for place in _PLACES for found in place.finditer(value)]
    # Unlike a sentence, a variable ends with its URL, so a slash may be part of the password.
    if login := re.match(r"[\w+:.-]{1,40}://([^\s/:]*):(?!\d+/)(\S+)@", value):
        places.append(login[2])
        basic = unquote(f"{login[1]}:{login[2]}").encode(errors="replace")
        yield base64.b64encode(basic).decode()
    for secret in places:
        yield from (secret, unquote(secret))


def is_secret(name: str, value: str) -> bool:
    if _ABOUT_A_SECRET.search(name):
        return False
    if _SECRET_NAME.search(name):
        return not _is_file(value)
    plain = len(value) <= _MAX_WORD_LENGTH and (_WORDS.fullmatch(value) or value.isdigit())
    return bool(_MAYBE_SECRET_NAME.search(name)) and not plain and not _is_file(value)


def _is_file(value: str) -> bool:
    return "/" in value and os.path.exists(value)


def _spellings(secret: str) -> str:
    """A pattern for the secret as it is, percent-encoded, or escaped by `repr` or as JSON."""
    pattern = "".join(map(_spellings_of_character, secret))
    if len(secret) <= _MAX_WORD_LENGTH and secret.isalpha():  # not as part of a longer word
        return rf"(?:(?<![A-Za-z])|(?<=\\[nrt])|(?<=%[0-9][A-Fa-f])){pattern}(?![A-Za-z])"
    return pattern


def _spellings_of_character(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    data = character.encode(errors="surrogateescape")
    percent = "".join(f"%{byte:02X}" for byte in data)
    escapes = ascii(character)[1:-1], json.dumps(character)[1:-1], repr(data)[2:-1]
    forms = {character, percent, percent.lower(), *escapes}
    forms |= {" ": {"+"}, "'": {"\\'"}, "/": {"\\/"}}.get(character, set())
    return f"(?:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"
