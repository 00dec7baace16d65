"""An LLM agent's content: made from the payload, changed by middleware, and put to the model."""

from typing import Any

import msgspec
from msgspec import Raw

from keylane.errors import StepFailed
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.values import decode, encode
from keylane.messages.attachments import attachment
from keylane.messages.conversations import Message
from keylane.project.annotations import ORIGIN

_SHAPE = 'middleware must return the content, {"role": ..., "parts": [{"text": ...}]}, or None'

_fields = msgspec.json.Decoder(dict[str, Raw]).decode  # numbers keep the producer's spelling
_encode = msgspec.json.Encoder().encode


def content_of(payload: bytes) -> dict[str, Any]:
    """The payload's JSON, without where it was read, and then a part for each of its files."""
    fields = _fields(payload)
    fields.pop(ORIGIN, None)
    entries = decode(fields["files"]) if "files" in fields else None
    files = []
    for entry in entries if isinstance(entries, list) else ():
        if file := attachment(entry):
            files.append(msgspec.to_builtins(file))
            del entry["data"]
    if files:
        fields["files"] = Raw(_encode(entries))
    return {"role": "user", "parts": [{"text": _encode(fields).decode()}, *files]}


def question_of(content: Any, headers: HiddenHeaders) -> Message:
    parts = content.get("parts") if isinstance(content, dict) else None
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise StepFailed(_SHAPE)
    texts, files = [], []
    for part in parts:
        if isinstance(part.get("text"), str):
            texts.append(part["text"])
        if file := attachment(part):
            files.append(file)
        elif isinstance(part.get("files"), list):
            for entry in part["files"]:
                if file := attachment(entry):
                    files.append(file)
                else:
                    texts.append(encode(entry, "a file").decode())
        elif not isinstance(part.get("text"), str):
            raise StepFailed(f"{_SHAPE}. A part that is a file needs Base64 `data` and `mime_type`")
    text = headers.removed("\n".join(texts))
    if not (text.strip() or files):
        raise StepFailed("middleware left no text in the content, so there is nothing to ask")
    return Message("user", text, files=tuple(files))
