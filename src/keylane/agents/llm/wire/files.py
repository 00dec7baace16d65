"""A user's or a tool's message with its files. Only the bytes in the message are used."""

import base64
import json

from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import BinaryContent

from keylane.agents.llm.providers import Api
from keylane.agents.llm.wire.target import Target
from keylane.messages.attachments import bare_type, is_text, text_file
from keylane.messages.conversations import File, Message

_MAX_NAME_LENGTH = 200
_ALIASES = {"image/jpg": "image/jpeg"}

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = "application/pdf"
_OFFICE = "application/vnd.openxmlformats-officedocument."
_WORD_AND_EXCEL = (
    "application/msword",
    "application/vnd.ms-excel",
    f"{_OFFICE}wordprocessingml.document",
    f"{_OFFICE}spreadsheetml.sheet",
)
_RESPONSES = (*_IMAGES, _PDF, *_WORD_AND_EXCEL, f"{_OFFICE}presentationml.presentation")
# What each API takes besides text. A type with no subtype stands for all of them.
_TAKEN: dict[Api, tuple[str, ...]] = {
    "openai": _RESPONSES,
    "azure": _RESPONSES,
    "anthropic": (*_IMAGES, _PDF),
    "google": ("image", "audio", "video", _PDF),
    "bedrock": (*_IMAGES, _PDF, *_WORD_AND_EXCEL),
    "deepseek": _IMAGES,
    "together": _IMAGES,
    "openrouter": (*_IMAGES, _PDF),
    "compatible": (*_IMAGES, _PDF),
}


def content_for(target: Target, message: Message, earlier: bool) -> str | list[str | BinaryContent]:
    """Plain text where that will do, since not every server takes a list of parts.

    A file of an `earlier` turn that this model cannot take is only named, so a session goes on.
    """
    parts: list[str | BinaryContent] = [message.text] if message.text.strip() else []
    for file in message.files:
        parts += _parts(target, file, earlier)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else parts


def _parts(target: Target, file: File, earlier: bool) -> list[str | BinaryContent]:
    mime_type = bare_type(file.mime_type)[:_MAX_NAME_LENGTH]
    mime_type = _ALIASES.get(mime_type, mime_type)
    name = f"{json.dumps(file.name[:_MAX_NAME_LENGTH], ensure_ascii=False)} " if file.name else ""
    label = f"file {name}({mime_type})"
    usable = is_text(mime_type) or _takes(target, mime_type)
    if not file.data or (earlier and not usable):
        return [f"[Attached, but not included here: {label}]"]
    if not usable:
        raise UserError(f"it cannot take the {label}")
    if is_text(mime_type) and (opened := text_file(file.data)):
        return [f"[Attached: {label}]\n{opened.text}\n[End of file]"]
    try:
        data = base64.b64decode(file.data, validate=True)
    except ValueError:
        raise UserError(f"the data of the {label} is not Base64") from None
    return [f"[Attached: {label}]", BinaryContent(data, media_type=mime_type)]


def _takes(target: Target, mime_type: str) -> bool:
    kind, taken = mime_type.partition("/")[0], _TAKEN[target.api]
    ability = {"image": "image", "audio": "audio_file", "video": "video"}.get(kind, "document")
    able = target.profile.get(f"supports_{ability}_input", True)
    return bool(able) and (mime_type in taken or kind in taken)
