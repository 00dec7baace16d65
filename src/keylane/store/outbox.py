"""The outbox's rows, and how this process's relay is told of them."""

import threading
from typing import Literal

import msgspec
from msgspec import Struct

from keylane.errors import KeylaneError
from keylane.journal.changes import Outgoing

outbox_written = threading.Event()  # set by this process's worker after each commit
round_wanted = threading.Event()


def hurry() -> None:
    """Someone is waiting for an end or a child: this process's next round need not keep pace."""
    round_wanted.set()
    outbox_written.set()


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
