"""The forms in which an attached file is written, and the text of one that reaches a model so."""

import base64
import binascii
import re
from typing import Any, NamedTuple

from keylane.messages.conversations import File

_TEXT_ENDINGS = ("json", "jsonl", "/xml", "+xml", "yaml", "toml", "/csv", "/sql", "/javascript")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_MIME_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+", re.ASCII)
_STANDARD = str.maketrans("-_", "+/", "\r\n")


class TextFile(NamedTuple):
    text: str
    prefix: str  # of a data URL

    def data(self, text: str) -> str:
        """Of the same file with another text, in UTF-8."""
        return self.prefix + base64.b64encode(text.encode(errors="replace")).decode()


def bare_type(mime_type: str) -> str:
    return mime_type.partition(";")[0].strip().lower()


def is_text(mime_type: str) -> bool:
    kind = bare_type(mime_type)
    return kind.startswith("text/") or kind.endswith(_TEXT_ENDINGS)


def split_data(data: str) -> tuple[str, str]:
    """The prefix of a data URL, and the rest on one line, in Base64's standard alphabet."""
    prefix = found[0] if (found := _DATA_URL.match(data)) else ""
    return prefix, data[len(prefix) :].translate(_STANDARD)


def attachment(entry: Any) -> File | None:
    """None for an entry that is no file, and so reaches a model as it is written."""
    if not isinstance(entry, dict):
        return None
    data, kind, name = entry.get("data"), entry.get("mime_type"), entry.get("name")
    if not (isinstance(data, str) and isinstance(kind, str)):
        return None
    kind, (_, data) = bare_type(kind), split_data(data)
    if not kind.startswith("text/"):  # whose `data` may be a plain word
        data += "=" * (-len(data) % 4)
    try:
        if not (binascii.a2b_base64(data, strict_mode=True) and _MIME_TYPE.fullmatch(kind)):
            return None
    except ValueError:
        return None
    return File(kind, data, name if isinstance(name, str) else None)


def text_file(data: str) -> TextFile | None:
    """None if the data is not Base64."""
    prefix, data = split_data(data)
    data = data.rstrip().rstrip("=")
    try:
        raw = base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        return None
    from bs4 import UnicodeDammit  # slow to import

    text = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return TextFile(text or "", prefix)
