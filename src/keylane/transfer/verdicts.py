"""Copies the `verdicts` topic into PostgreSQL, with its position in the same transaction.

Every api node reads the whole topic. The first to store a stretch wins, and the others stand back.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition

from keylane.clock import from_datetime
from keylane.journal.changes import as_text
from keylane.messages.receipts import split_key
from keylane.messages.results import ENDED
from keylane.messages.verdicts import Verdict
from keylane.operations.verdicts import PLAIN_ID, row_id
from keylane.store.arguments import SEPARATOR
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.transfer.copier import Copier

BATCH = 10_000
# A short run's verdicts mostly come within this time, and then only its last one is written.
GATHER_SECONDS = 0.5
STAND_BACK_SECONDS = 2
MEASURE_SECONDS = 2

_plain_key = re.compile(f"({PLAIN_ID})/({PLAIN_ID})".encode()).fullmatch
_decode = msgspec.json.Decoder(Verdict).decode


class Projector(Copier):
    name = "projector"

    def serve(self, db: Database, stop: threading.Event) -> None:
        with closing(clients.consumer(self._settings, self._settings.topic(self.name))) as reader:
            while not stop.is_set():
                self._follow(db, reader, stop)
                stop.wait(STAND_BACK_SECONDS)

    def _follow(self, db: Database, reader: Consumer, stop: threading.Event) -> None:
        """Copy from the stored position on, until another process moves it."""
        position = scalar(db, SQL["locate_verdicts"])
        offsets = msgspec.json.decode(position, type=dict[int, int])
        topic = self._settings.topic("verdicts")
        found = reader.list_topics(topic, timeout=2).topics[topic]
        if found.error:
            raise KafkaException(found.error)
        reader.assign(
            [
                TopicPartition(topic, number, offsets.get(number, OFFSET_BEGINNING))
                for number in found.partitions
            ]
        )
        self.ready, behind, measure_at = True, False, 0.0
        while not stop.is_set():
            self._stalls.turn()
            if time.monotonic() > measure_at:
                measure_at = time.monotonic() + MEASURE_SECONDS
                reached = {(topic, number): offsets.get(number, 0) for number in found.partitions}
                self._stalls.measure(reader, reached)
            if (first := reader.poll(GATHER_SECONDS)) is None:
                continue
            if not behind:
                stop.wait(GATHER_SECONDS)
            batch = [first, *reader.consume(BATCH - 1, 0)]
            behind = len(batch) == BATCH
            if not (latest := _latest(batch, offsets)):
                continue
            expected, position = position, as_text(offsets)
            with self._stalls.storing([(topic, number) for number in found.partitions]):
                if not scalar(db, SQL["copy_verdicts"], (expected, position, *_columns(latest))):
                    return


def _latest(batch: Sequence[Message], offsets: dict[int, int]) -> dict[bytes, bytes | None]:
    """Each run's last record. Moves `offsets` past the batch."""
    latest, last = {}, {}
    for message in batch:
        if error := message.error():
            clients.problems(error)
        else:
            latest[message.key() or b""] = message.value()
            last[message.partition()] = message
    for message in last.values():
        offsets[clients.partition_of(message)[1]] = clients.offset_of(message) + 1
    return latest


def _columns(latest: dict[bytes, bytes | None]) -> tuple[str, ...]:
    """The arguments of `copy_verdicts` that follow the position."""
    rows: dict[bytes, tuple[str, str, str, str, bytes]] = {}
    removed = []
    for key, body in latest.items():
        plain = _plain_key(key)
        id = plain[2] + b" " + plain[1] if plain else _odd_id(key)
        if not body:
            removed.append(id)
            continue
        try:
            rows[id] = _row(body)
        except (ValueError, TypeError, RecursionError) as error:
            clients.problems.report("verdict", "a verdict cannot be read", cause=str(error))
    names, acknowledgements, times, minutes, bodies = list(zip(*rows.values(), strict=True)) or (
        [()] * 5
    )
    tally = Counter(zip(names, acknowledgements, minutes, strict=True))
    return (
        SEPARATOR.encode().join([*rows, *removed]).decode(),
        *map(" ".join, (names, acknowledgements, times, minutes)),
        SEPARATOR.encode().join(bodies).decode(errors="replace"),
        as_text([(*kind, runs) for kind, runs in tally.items()]),
    )


def _row(body: bytes) -> tuple[str, str, str, str, bytes]:
    verdict = _decode(body)
    evidence, ended_in = verdict.evidence, 0
    if evidence.status in ENDED:
        ended_in = int((evidence.status_at or verdict.at).timestamp()) // 60
    acknowledged = "t" if verdict.acknowledged_by else "f"
    return verdict.verdict, acknowledged, str(from_datetime(verdict.at)), str(ended_in), body


def _odd_id(key: bytes) -> bytes:
    return row_id(*split_key(key.decode(errors="replace"))).encode()
