"""Exceptions as text that can be stored and shown."""

import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import keylane.errors
from keylane.errors import KeylaneError, Rejected, StepFailed, WaitTimeout
from keylane.scrubbing import scrub

MAX_MESSAGE_LENGTH = 4000
MAX_TRACEBACK_LENGTH = 16_000
MAX_FRAMES = 40  # of one exception: the first and the last
MAX_EXCEPTIONS = 5  # of one chain or group
MAX_REPORTED = 100
_EXPLAINED = (StepFailed, Rejected, WaitTimeout, KeylaneError)
_KEYLANE = Path(keylane.errors.__file__).parent
_RUNTIME = (f"{_KEYLANE}/", f"{Path(traceback.__file__).parent}/asyncio/")
_DEMO = f"{_KEYLANE}/demo/project/"
# Their messages are made of the code's own names, and never of data.
_ABOUT_CODE = (AttributeError, ImportError, NameError, ZeroDivisionError)


class Relayed:
    """An exception of another process, which has put it into words."""

    text: str
    tracebacks: tuple[str, str]  # with data, and without. Empty if it had none of users' frames

    def __repr__(self) -> str:
        return self.text


def describe(error: BaseException) -> str:
    """The error's type and message, without secrets."""
    if isinstance(error, Relayed):
        return error.text
    if isinstance(error, BaseExceptionGroup):
        return describe(error.exceptions[0])
    message = _message(error)
    if not (message and isinstance(error, _EXPLAINED)):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    return storable(message, MAX_MESSAGE_LENGTH)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return ""


def storable(text: str, most: int) -> str:
    text = scrub(text[: 16 * most])  # well past the cut, so that it halves no secret
    if len(text) > most:
        text = text[:most] + "…"
    return text.encode(errors="backslashreplace").decode()


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Without Keylane's and asyncio's, so the first is the user's own."""
    return _users(traceback.extract_tb(error.__traceback__))


def _users(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [
        each
        for each in frames
        if not each.filename.startswith(_RUNTIME) or each.filename.startswith(_DEMO)
    ]


def traceback_of(error: BaseException, *, with_data: bool = True) -> str:
    """The error itself, then its causes. A message may quote data, which a node's log has not."""
    if isinstance(error, Relayed):
        return error.tracebacks[not with_data]
    return storable("\n".join(_blocks(error, "Traceback", [], with_data)), MAX_TRACEBACK_LENGTH)


def stack_of(frames: Iterable[traceback.FrameSummary]) -> str:
    """Of code that is running. It quotes no data."""
    lines = _shortened(traceback.format_list(_users(frames)))
    return storable(f"Stack (most recent call last):\n{lines}".rstrip(), MAX_TRACEBACK_LENGTH)


def _shortened(lines: list[str]) -> str:
    if len(lines) > MAX_FRAMES:
        lines[MAX_FRAMES // 2 : -MAX_FRAMES // 2] = [f"  [{len(lines) - MAX_FRAMES} more]\n"]
    return "".join(lines)


def _blocks(
    error: BaseException, title: str, seen: list[BaseException], with_data: bool
) -> Iterator[str]:
    if len(seen) >= MAX_EXCEPTIONS or any(error is each for each in seen):
        return
    seen.append(error)
    frames, message = users_frames(error), _message(error)
    lines = traceback.format_list(frames)
    if not with_data and frames and (frames[-1].line or "").startswith("raise "):
        lines[-1] = lines[-1].partition("\n")[0] + "\n"  # that line is the message again
    if not (with_data or type(error) in _ABOUT_CODE or _names_a_literal(error, frames)):
        message = ""
    notes = getattr(error, "__notes__", ()) if with_data else ()
    last = "\n".join([f"{type(error).__name__}: {message}".removesuffix(": "), *map(str, notes)])
    last = storable(last, MAX_MESSAGE_LENGTH)
    yield f"{title} (most recent call last):\n{_shortened(lines)}{last}"
    context = None if error.__suppress_context__ else error.__context__
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _blocks(member, "In that group", seen, with_data)
    if error.__cause__ is not None:
        yield from _blocks(error.__cause__, "Caused by", seen, with_data)
    elif context is not None:
        yield from _blocks(context, "While handling", seen, with_data)


def _names_a_literal(error: BaseException, frames: list[traceback.FrameSummary]) -> bool:
    """A missing key that is written in the code is no data."""
    line = (frames[-1].line or "").replace('"', "'") if frames else ""
    return type(error) is KeyError and f"[{_message(error)}]" in line


def raised_for(error: BaseException) -> Iterator[BaseException]:
    """It, and those that it was raised to report. A bug in an `except` block reports nothing."""
    pending, count = [error], 0
    while pending and (count := count + 1) <= MAX_REPORTED:
        yield (each := pending.pop())
        frames = users_frames(each)
        on_purpose = frames and (frames[-1].line or "").startswith("raise")
        earlier = each.__cause__ or (each.__context__ if on_purpose else None)
        pending += [] if earlier is None else [earlier]
        pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
