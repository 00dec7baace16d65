"""Calls a function in `codecs/`, and puts what it returns or raises in the terms of a format."""

import asyncio
import functools
import inspect
import socket
import traceback
from collections.abc import Awaitable
from typing import Any

from keylane.formats.codec import BadRecord, Unavailable, Unequipped
from keylane.formats.custom_decimals import with_decimals, with_trimmed
from keylane.journal import values
from keylane.journal.failures import raised_for, storable
from keylane.project.code import ProjectCode
from keylane.project.problems import Place
from keylane.project.sources import CODECS

TextHeaders = dict[str, str | None]

_BYTES = (bytes, bytearray, memoryview)
_MAY_PASS = (ConnectionError, TimeoutError, socket.gaierror)
# Those of httpx, requests and aiohttp, which need not come from one of Python's own.
_MAY_PASS_BY_NAME = {"TransportError", "ConnectionError", "Timeout", "ClientConnectionError"}


def decode(code: ProjectCode, reference: str, data: bytes, headers: TextHeaders) -> bytes:
    """The event, as JSON. Bytes that the function returns are that already."""
    event = _call(code, reference, data, dict(headers))
    if event is None:
        raise BadRecord(
            f"the codec {reference} returned None. Return the event, and leave records out with "
            "the connector's `when`"
        )
    if isinstance(event, _BYTES):
        return bytes(event)
    if hasattr(event, "DESCRIPTOR") and hasattr(event, "ListFields"):
        return _from_protobuf(event)
    try:
        return with_decimals(event, values.encode(event, "it"))
    except BadRecord:
        raise
    except Exception as error:  # a model's own serializer may raise anything
        kind = type(event).__name__
        raise BadRecord(
            f"the codec {reference} returned a {kind} that cannot be made into JSON"
        ) from error


def _from_protobuf(message: Any) -> bytes:
    """As `format: protobuf` would give it."""
    try:
        from keylane.formats.protobuf.reading import Room
    except ImportError:
        raise Unavailable(
            "a codec returned a Protobuf message: install keylane[protobuf]"
        ) from None
    convert = _converter(message.DESCRIPTOR)
    return with_trimmed(lambda: convert(message, Room()))


@functools.lru_cache(maxsize=256)
def _converter(message_type: Any) -> Any:
    from keylane.formats.protobuf.reading import converter

    return converter(message_type, {})


def encode(
    code: ProjectCode, reference: str, value: bytes, headers: TextHeaders
) -> tuple[bytes, TextHeaders]:
    """A record's value from JSON, and its headers, which the function may have changed."""
    headers = dict(headers)
    data = _call(code, reference, values.decode(value), headers)
    if not isinstance(data, (*_BYTES, str)):
        kind = "None" if data is None else f"a {type(data).__name__}"
        raise BadRecord(f"the codec {reference} returned {kind}, and must return bytes")
    try:
        for name, text in headers.items():
            name.encode(), text is None or text.encode()
        return data.encode() if isinstance(data, str) else bytes(data), headers
    except AttributeError:
        raise BadRecord(f"the codec {reference} set a header that is not text") from None
    except UnicodeError:
        raise BadRecord(f"the codec {reference} gave text with a lone surrogate") from None


def _call(code: ProjectCode, reference: str, value: Any, headers: TextHeaders) -> Any:
    function = code.function(CODECS, reference)
    try:
        result = function(value, headers)
        return _runner().run(_awaited(result)) if inspect.isawaitable(result) else result
    except BaseException as error:
        text = f"the codec {reference} raised {_without_data(error, code)}"
        if _may_pass(error):
            raise Unavailable(text) from error
        raise (Unequipped if any(map(_lacks, raised_for(error))) else BadRecord)(text) from error


@functools.cache
def _runner() -> asyncio.Runner:
    """One loop for every call, since a client that the module keeps is bound to it."""
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _may_pass(error: BaseException) -> bool:
    return any(
        isinstance(each, _MAY_PASS)
        or any(kind.__name__ in _MAY_PASS_BY_NAME for kind in type(each).__mro__)
        for each in raised_for(error)
    )


def _lacks(error: BaseException) -> bool:
    """A library, a file or an environment variable."""
    if isinstance(error, KeyError):
        modules = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
        return bool(modules) and modules[-1].get("__name__") == "os"
    return isinstance(error, ImportError | FileNotFoundError | PermissionError)


def _without_data(error: BaseException, code: ProjectCode) -> str:
    """Its type and place. A message may quote the record, unless it is written in the code."""
    message = place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if file := code.file_at(frame.f_code.co_filename):
            place = f" at {Place(file, line)}"
            said = error.args[0] if len(error.args) == 1 else None
            written = type(said) is str and said in frame.f_code.co_consts
            message = f": {storable(str(said), 300)}" if written else message
    return f"{type(error).__name__}{place}{message}"
