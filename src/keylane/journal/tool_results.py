"""A tool's result as the text that a model sees."""

from typing import Any

from keylane.journal.effects import NOT_RETRIED, WHAT_TO_DECLARE
from keylane.journal.redactions import Redactions
from keylane.journal.values import MAX_INLINE_BYTES, encode

MAX_SHOWN = 16_000  # characters of a large result
UNKNOWN = "It is not known whether the call took effect. A further call will wait for an operator."
UNFINISHED = "The run was stopped before this call was answered."


def result_text(result: Any, redactions: Redactions, call_id: str) -> str:
    """One this large is an artifact of the step that gave it."""
    encoded = encode(result, "the result")
    text = (result if isinstance(result, str) else encoded.decode()) or '""'
    text = redactions.text(text.replace(NOT_RETRIED, UNKNOWN).replace(WHAT_TO_DECLARE, ""))
    if len(encoded) <= MAX_INLINE_BYTES or len(text) <= MAX_SHOWN:
        return text
    return (
        f"{text[:MAX_SHOWN]}\n\n[This result was shortened: these are the first "
        f"{MAX_SHOWN} of its {len(text)} characters. All of it is stored as an "
        "artifact of the run.]"
    )
