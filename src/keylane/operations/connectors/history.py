"""Counting the history that a rewind would run again."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from hashlib import blake2b

from confluent_kafka import Message
from msgspec import json

from keylane.errors import UsageError
from keylane.operations.connectors.erased import Erased
from keylane.operations.connectors.fates import Fates
from keylane.operations.connectors.progress import Extent, Place
from keylane.operations.connectors.shapes import AgentHistory, Fate
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import Partition, offset_of, partition_of

MAX_LEFT_OUT = 40_000  # their offsets must fit in one record
_COUNTED_AS = {
    "run": "runs",
    "filtered": "filtered",
    "dead_letter": "dead_letters",
    "tombstone": "tombstones",
}


class History:
    """The records between a time and each agent's position, counted by their fates."""

    def __init__(self, places: Mapping[str, Mapping[Partition, Place]], erased: Erased) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.left_out: dict[int, set[int]] = defaultdict(set)
        self._places, self._erased = places, erased
        self._seen: set[bytes] = set()
        self._erased_ids: set[bytes] = set()
        self._oldest: int | None = None  # in milliseconds

    def of(self, agent: str) -> AgentHistory:
        counts = self.counts.get(agent, Counter())
        return AgentHistory(agent_name=agent, records=counts.total(), **counts)

    def read(
        self, settings: Settings, fates: Fates, extent: Extent, starts: dict[Partition, int]
    ) -> None:
        ends = {p: max(places[p].offset for places in self._places.values()) for p in starts}
        self._note_erased_ids(settings, fates, extent)
        for batch in clients.read_batches(settings, ends, starts=starts):
            for message, _, each in fates.of([m for m in batch if _is_before(m, ends)]):
                self._count(message, each)
        if sum(map(len, self.left_out.values())) > MAX_LEFT_OUT:
            raise UsageError(
                f"That history has over {MAX_LEFT_OUT:,} erased events, which is more than a "
                "rewind can leave out. Choose a later time."
            )

    def _note_erased_ids(self, settings: Settings, fates: Fates, extent: Extent) -> None:
        """A duplicate of an erased event made no run of its own, and must make none now."""
        starts: dict[Partition, int] = {}
        ends: dict[Partition, int] = {}
        for partition, end in extent.ends.items():
            own = (offset for number, offset, _ in self._erased.records if number == partition[1])
            if kept := [offset for offset in own if extent.first[partition] <= offset < end]:
                starts[partition], ends[partition] = min(kept), max(kept) + 1
        for batch in clients.read_batches(settings, ends, starts=starts):
            for judged in fates.of([message for message in batch if self._erased.has(message)]):
                self._erased_ids.update(filter(None, map(_identity, judged.fates)))

    def _count(self, message: Message, fates: list[Fate]) -> None:
        partition, offset = partition_of(message), offset_of(message)
        identities = [_identity(fate) for fate in fates]
        erased = self._erased.has(message) or not self._erased_ids.isdisjoint(identities)
        if erased:
            self.left_out[partition[1]].add(offset)
        at = message.timestamp()[1]
        self._oldest = at if self._oldest is None else min(at, self._oldest)
        for fate, identity in zip(fates, identities, strict=True):
            places = self._places.get(fate.agent_name)
            if not places or offset >= places[partition].offset:
                continue
            counted_as = "erased" if erased else _COUNTED_AS[fate.outcome]
            if counted_as == "runs" and identity:
                counted_as = "duplicates" if identity in self._seen else counted_as
                self._seen.add(identity)
            self.counts[fate.agent_name][counted_as] += 1

    def erasure_notes(self) -> Iterator[str]:
        last_at = self._erased.last_at
        if self.left_out or (
            last_at and self._oldest is not None and self._oldest < last_at / 1000
        ):
            yield (
                "People have been erased since this history began. The events of their erased runs "
                "and dead letters are left out. Any others of theirs will run: those that had no "
                "stored run then, and all of an erasure older than KEYLANE_RETENTION_DAYS. Repeat "
                "your erasures when the rewind is done."
            )


def _is_before(message: Message, ends: Mapping[Partition, int]) -> bool:
    return offset_of(message) < ends[partition_of(message)]


def _identity(fate: Fate) -> bytes | None:
    """Events are duplicates if they have one id in one lane."""
    if fate.event_id is None:
        return None
    return blake2b(json.encode((fate.agent_name, fate.key, fate.event_id)), digest_size=12).digest()
