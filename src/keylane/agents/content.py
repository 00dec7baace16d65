"""An LLM agent's content: made from the payload, changed by middleware, and put to the model."""

from base64 import b64decode
from typing import Any

import msgspec
from msgspec import Raw

from keylane.errors import StepFailed
from keylane.journal.collected import repeated
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.values import decode, encode
from keylane.messages.attachments import attachment
from keylane.messages.conversations import Message
from keylane.project.annotations import EVENTS, ORIGIN

_SHAPE = 'middleware must return the content, {"role": ..., "parts": [{"text": ...}]}, or None'

_fields = msgspec.json.Decoder(dict[str, Raw]).decode  # numbers keep the producer's spelling
_events = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_encode = msgspec.json.Encoder().encode


def content_of(
    payload: bytes,
    collected: bool = False,
    triggered: bool = False,
    with_origin: bool = False,
    key: str | None = None,
) -> dict[str, Any]:
    """The payload's JSON, by default without where it was read, and a part for each of its files.

    In a run that has `collected` its events, each is there once, under `_events`. One that was
    `triggered` with only a message, files and its shared session's `key` gets the message itself.
    """
    fields, files = _fields(payload), list[Any]()
    if collected and (events := _events_in(fields)):
        for name in repeated(fields, events[-1]):
            del fields[name]
        fields[EVENTS] = Raw(_encode([_shown(each, files, with_origin) for each in events]))
    text = _encode(_shown(fields, files, with_origin)).decode()
    if triggered and fields.keys() <= {"message", "files", key}:
        message, listed = (decode(fields.get(name, b"[]")) for name in ("message", "files"))
        is_text = isinstance(message, str) and message.strip()
        if is_text and isinstance(listed, list) and len(listed) == len(files):
            text = message
    return {"role": "user", "parts": [{"text": text}, *files]}


def _events_in(fields: dict[str, Raw]) -> list[dict[str, Raw]]:
    """A member of a sequence may be given another's output instead."""
    try:
        return _events(fields.get(EVENTS, b"[]"))
    except msgspec.ValidationError:
        return []


def _shown(fields: dict[str, Raw], files: list[Any], with_origin: bool) -> dict[str, Raw]:
    """Its files' data is moved to `files`."""
    if (
        (sent := fields.pop(ORIGIN, None))
        and with_origin
        and isinstance(origin := decode(sent), dict)
    ):
        origin.pop("headers", None)
        fields[ORIGIN] = Raw(_encode(origin))
    entries, before = decode(fields["files"]) if "files" in fields else None, len(files)
    for entry in entries if isinstance(entries, list) else ():
        if file := attachment(entry):
            files.append(msgspec.to_builtins(file))
            del entry["data"]
    if len(files) > before:
        fields["files"] = Raw(_encode(entries))
    return fields


def with_bytes(content: dict[str, Any]) -> dict[str, Any]:
    """As middleware gets it: each file's data is decoded."""
    text, *files = content["parts"]
    return content | {"parts": [text, *(it | {"data": b64decode(it["data"])} for it in files)]}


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
