"""Exceptions as text that can be stored and shown."""

from keylane.errors import KeylaneError, Rejected, StepFailed, WaitTimeout
from keylane.scrubbing import scrub

MAX_MESSAGE_LENGTH = 4000
_MAX_SEARCHED = 16 * MAX_MESSAGE_LENGTH  # well past the cut, so that it halves no secret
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
    if len(message) > MAX_MESSAGE_LENGTH:
        message = message[:MAX_MESSAGE_LENGTH] + "…"
    return message.encode(errors="backslashreplace").decode()
