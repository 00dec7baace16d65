"""Exceptions as text that can be stored and shown."""

import os
import re
from collections.abc import Iterable

from keylane.errors import KeylaneError, Rejected, StepFailed, WaitTimeout

LONGEST_MESSAGE = 4000
_SECRET_NAME = re.compile("KEY$|TOKEN|SECRET|PASSWORD|DATABASE_URL")
_SHORTEST_SECRET = 8  # shorter values would blank out ordinary words
_EXPLAINED = (StepFailed, Rejected, WaitTimeout, KeylaneError)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """The error's type and message, without the values of secret environment variables."""
    try:
        message = str(error)
    except Exception:
        message = ""
    if isinstance(error, BaseExceptionGroup):
        return describe(error.exceptions[0], secrets)
    if not (message and isinstance(error, _EXPLAINED)):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    for name in {*secrets, *filter(_SECRET_NAME.search, os.environ)}:
        if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            message = message.replace(value, f"[{name}]")
    if len(message) > LONGEST_MESSAGE:
        message = message[:LONGEST_MESSAGE] + "…"
    return message.encode(errors="backslashreplace").decode()
