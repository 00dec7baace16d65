"""The records on `positions` that name the emitted records which each topic got last."""

from typing import Literal

import msgspec

from keylane.messages.dead_letters import EMIT_ROLE
from keylane.router.position_records import POSITIONS_PARTITION
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.job import decoded

_TALLIES = f"{EMIT_ROLE}/".encode()


class Tally(msgspec.Struct, frozen=True):
    """The last batch, by operation id. To a router it is a position that no agent has."""

    v: Literal[1] = 1
    topic_id: str = ""
    offsets: dict[str, int] = {}
    written: list[str] = []
    rejected: list[str] = []
    keyless: list[str] = []  # of the rejected, those that lack the key which the topic needs


_decode_tally = msgspec.json.Decoder(Tally).decode


def read_tallies(settings: Settings) -> dict[str, Tally]:
    """By topic."""
    partition = settings.topic("positions"), POSITIONS_PARTITION
    ends = clients.end_offsets(clients.admin(settings), [partition])
    latest = {
        key: message
        for batch in clients.read_batches(settings, ends)
        for message in batch
        if (key := message.key() or b"").startswith(_TALLIES)
    }
    return {key.split(b"/")[1].decode(): decoded(_decode_tally, it) for key, it in latest.items()}


def tally_record(topic: str, tally: Tally) -> tuple[bytes, bytes, int]:
    """Its value, key and partition."""
    return msgspec.json.encode(tally), b"%b%b/0" % (_TALLIES, topic.encode()), POSITIONS_PARTITION
