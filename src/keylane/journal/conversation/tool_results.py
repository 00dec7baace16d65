"""A tool's result as the text that a model sees."""

from typing import Any

from keylane.files import TOOL_FILE
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.effects import NOT_RETRIED, WHAT_TO_DECLARE
from keylane.journal.redactions import Redactions
from keylane.journal.values import MAX_INLINE_BYTES, digest, encode
from keylane.messages.attachments import attachment
from keylane.messages.conversations import File

MAX_SHOWN = 16_000  # characters of a large result
READER = "read_tool_result"
UNKNOWN = "It is not known whether the call took effect. A further call will wait for an operator."
UNFINISHED = "The run was stopped before this call was answered."
ENDED = "The call ended the run."


def result_text(result: Any, redactions: Redactions, headers: HiddenHeaders, call_id: str) -> str:
    text, is_cut = whole_text(without_files(result)[0], redactions, headers)
    return part_of(text, result_id(call_id, text), 0) if is_cut else text


def without_files(result: Any) -> tuple[Any, tuple[File, ...]]:
    """The JSON of a result with each `ToolFile` only described, and the files that have data."""
    files: list[File] = []

    def described(value: Any) -> Any:
        if not (isinstance(value, dict) and value.get("type") == TOOL_FILE):
            return value
        if file := attachment(value):
            files.append(file)
        return {name: it for name, it in value.items() if it is not None and name != "data"}

    shown = [*map(described, result)] if isinstance(result, list) else described(result)
    return shown, tuple(files)


def whole_text(result: Any, redactions: Redactions, headers: HiddenHeaders) -> tuple[str, bool]:
    """And whether it is too large to be shown at once."""
    encoded = encode(result, "the result")
    text = headers.removed(result if isinstance(result, str) else encoded.decode()) or '""'
    text = redactions.text(text.replace(NOT_RETRIED, UNKNOWN).replace(WHAT_TO_DECLARE, ""))
    return text, len(encoded) > MAX_INLINE_BYTES and len(text) > MAX_SHOWN


def result_id(call_id: str, text: str) -> str:
    """Not the call's id alone, which some providers use again in the session's next run."""
    return f"r{digest(call_id.encode(), text.encode())[:10]}"


def part_of(text: str, name: str, offset: int, reader: str = READER) -> str:
    end = min(offset + MAX_SHOWN, len(text))
    if end == len(text):
        return f"{text[offset:]}\n\n[This is the end of the result.]"
    which = f"characters {offset} to {end}" if offset else f"the first {end}"
    return (
        f"{text[offset:end]}\n\n[This result was shortened: these are {which} of its {len(text)} "
        f'characters. To read on, call {reader} with result_id "{name}" and offset {end}.]'
    )
