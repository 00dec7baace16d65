"""Exceptions as text that can be stored and shown."""

from keylane.errors import KeylaneError, Rejected, StepFailed, WaitTimeout
from keylane.scrubbing import scrub

LONGEST_MESSAGE = 4000
_MAX_SEARCHED = 16 * LONGEST_MESSAGE  # well past the cut, so that it halves no secret
_EXPLAINED = (StepFailed, Rejected, WaitTimeout, KeylaneError)


def describe(error: BaseException) -> str:
    """The error's type and message, without secrets."""
    try:
        message = str(error)
    except Exception:
        message = ""
    if isinstance(error, BaseExceptionGroup):
        return describe(error.exceptions[0])
    if not (message and isinstance(error, _EXPLAINED)):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    message = scrub(message[:_MAX_SEARCHED])
    if len(message) > LONGEST_MESSAGE:
        message = message[:LONGEST_MESSAGE] + "…"
    return message.encode(errors="backslashreplace").decode()
