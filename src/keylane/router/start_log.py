"""Partition 0 of `positions`, read as far as it goes. Anyone may append, outside a transaction."""

import uuid
from collections.abc import Iterable

import msgspec
from confluent_kafka.admin import AdminClient

from keylane.project.renames import Names
from keylane.router.position_records import (
    STARTS_PARTITION,
    Notice,
    Reading,
    Rewind,
    Start,
    read_starts,
)
from keylane.settings import Settings
from keylane.streams import clients


class StartLog:
    def __init__(self, settings: Settings) -> None:
        self.fixed: dict[Reading, Start] = {}
        self.shares: dict[Reading, frozenset[str]] = {}
        self.names = Names()
        self.rewinds: list[tuple[str, Rewind]] = []  # each with its topic
        self.notices: dict[str, Notice] = {}  # the latest of each id
        self._settings = settings
        self._partition = settings.topic("positions"), STARTS_PARTITION
        self._end = 0

    def catch_up(self, admin: AdminClient) -> None:
        if (end := clients.end_offsets(admin, [self._partition])[self._partition]) <= self._end:
            return
        originals, notices = dict(self.names.originals), dict(self.notices)
        for start in read_starts(self._settings, end, self._end):
            if start.rewind is not msgspec.UNSET:
                self.rewinds.append((start.reading.topic, start.rewind))
            elif start.notice is not msgspec.UNSET:
                notices[start.notice.id] = start.notice
            else:
                self.fixed.setdefault(start.reading, start)
            if start.shares is not None:
                self.shares[start.reading] = frozenset(start.shares)
            if start.original:
                originals[start.reading.agent] = start.original
        self.names, self.notices, self._end = Names(originals), notices, end

    def write(self, starts: Iterable[Start]) -> None:
        self._append({uuid.uuid4().hex: start for start in starts})

    def write_rewind(self, topic: str, rewind: Rewind) -> None:
        reading = Reading("rewind", topic, "")
        self._append({rewind.id: Start(reading=reading, topic_id=None, offsets=[], rewind=rewind)})

    def write_notices(self, notices: Iterable[Notice]) -> None:
        reading = Reading("notice", "", "")
        self._append(
            {n.id: Start(reading=reading, topic_id=None, offsets=[], notice=n) for n in notices}
        )

    def _append(self, starts: dict[str, Start]) -> None:
        records = {key.encode(): msgspec.json.encode(start) for key, start in starts.items()}
        clients.write(clients.producer(self._settings), self._partition, records)
