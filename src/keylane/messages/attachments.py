"""The attached files that reach a model as text."""

import base64
import codecs
import re
from typing import NamedTuple

_TEXT_ENDINGS = ("json", "jsonl", "/xml", "+xml", "yaml", "toml", "/csv", "/sql", "/javascript")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_STANDARD = str.maketrans("-_", "+/", "\r\n")


class TextFile(NamedTuple):
    text: str
    encoding: str
    prefix: str  # of a data URL

    def data(self, text: str) -> str:
        """Of the same file with another text."""
        return self.prefix + base64.b64encode(text.encode(self.encoding, "replace")).decode()


def is_text(mime_type: str) -> bool:
    kind = mime_type.partition(";")[0].strip().lower()
    return kind.startswith("text/") or kind.endswith(_TEXT_ENDINGS)


def text_file(data: str) -> TextFile | None:
    """None if the data is not Base64."""
    prefix = found[0] if (found := _DATA_URL.match(data)) else ""
    data = data[len(prefix) :].translate(_STANDARD).rstrip().rstrip("=")
    try:
        raw = base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        return None
    encoding = _encoding(raw)
    return TextFile(raw.decode(encoding, "replace"), encoding, prefix)


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        raw.decode()
    except UnicodeDecodeError:  # as spreadsheets on Windows write it
        return "cp1252"
    return "utf-8-sig" if raw.startswith(codecs.BOM_UTF8) else "utf-8"
