"""The outbox's rows, and how this node's relay is told of them."""

import threading
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct

from keylane.errors import KeylaneError
from keylane.journal.changes import Outgoing

TELLING_SECONDS = 0.05  # between two messages to the node, unless it is to hurry

outbox_written = threading.Event()  # set by the worker after each commit
round_wanted = threading.Event()


def hurry() -> None:
    """Someone is waiting for an end or a child: this process's next round need not keep pace."""
    round_wanted.set()
    outbox_written.set()


def keep_telling(tell_node: Callable[[bool], object]) -> None:
    """For a thread of the worker's process, which has no relay. It says whether to `hurry`."""
    while outbox_written.wait():
        outbox_written.clear()
        if wanted := round_wanted.is_set():
            round_wanted.clear()
        tell_node(wanted)
        round_wanted.wait(TELLING_SECONDS)


class OutboxRecord(Struct, array_like=True):
    """One row of the outbox."""

    v: Literal[1]
    records: list[Outgoing]


_records = msgspec.msgpack.Decoder(OutboxRecord)


def outbox_record(records: list[Outgoing]) -> bytes | None:
    return msgspec.msgpack.encode(OutboxRecord(1, records)) if records else None


def outgoing_in(row: bytes) -> list[Outgoing]:
    try:
        return _records.decode(row).records
    except msgspec.DecodeError as error:
        raise KeylaneError(
            f"A row of the outbox cannot be read: {error}. "
            "If a newer Keylane wrote it, upgrade this node."
        ) from None
