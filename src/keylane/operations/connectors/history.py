"""Counting the history that a rewind would run again."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from hashlib import blake2b

from confluent_kafka import Message
from msgspec import json

from keylane.errors import UsageError
from keylane.lanes.event_ids import span_of, written_together
from keylane.operations.connectors.erased import Erased
from keylane.operations.connectors.fates import Fates, Judged
from keylane.operations.connectors.progress import Extent, Place
from keylane.operations.connectors.shapes import AgentHistory, Fate
from keylane.operations.connectors.stored_runs import Spot, spot_of
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import Partition, offset_of, partition_of

MAX_LEFT_OUT = 40_000  # their offsets must fit in one record
_MAX_DOUBTS = 1000
_COUNTED_AS = {
    "run": "runs",
    "signal": "signals",
    "filtered": "filtered",
    "dead_letter": "dead_letters",
    "tombstone": "tombstones",
}


class History:
    """The records between a time and each agent's position, counted by their fates."""

    def __init__(self, places: Mapping[str, Mapping[Partition, Place]], erased: Erased) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.left_out: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        self.in_doubt: dict[Spot, str | None] = {}  # why the first of them cannot be read
        self._places, self._erased = places, erased
        self._span = 0
        self._seen: dict[bytes, int] = {}  # the timestamp of each id's latest run
        self._erased_ids: set[bytes] = set()
        self.oldest: int | None = None  # in milliseconds

    def of(self, agent: str) -> AgentHistory:
        counts = self.counts.get(agent, Counter())
        return AgentHistory(agent_name=agent, records=counts.total(), **counts)

    def read(
        self, settings: Settings, fates: Fates, extent: Extent, starts: dict[Partition, int]
    ) -> None:
        """For one connector. A record counts once for each that brings it to an agent."""
        self._span = span_of(fates.dedupe_for)
        ends = {p: max(places[p].offset for places in self._places.values()) for p in starts}
        self._note_erased_ids(settings, fates, extent)
        for batch in clients.read_batches(settings, ends, starts=starts):
            for judged in fates.of([m for m in batch if _is_before(m, ends)]):
                self._count(judged)
        if sum(len(it) for own in self.left_out.values() for it in own.values()) > MAX_LEFT_OUT:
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
            for judged in fates.of([m for m in batch if spot_of(m) in self._erased.records]):
                spot = spot_of(judged.message)
                self._note_doubt(judged)
                for fate in judged.fates:
                    agent, identity = fate.agent_name, _identity(fate)
                    counts = fate.outcome in ("run", "signal") or spot in self._erased.own.get(
                        agent, ()
                    )
                    if identity and counts and self._erased.holds_for(agent, spot):
                        self._erased_ids.add(identity)

    def _note_doubt(self, judged: Judged) -> None:
        spot = spot_of(judged.message)
        if judged.in_doubt and (len(self.in_doubt) < _MAX_DOUBTS or spot in self._erased.records):
            self.in_doubt[spot] = judged.fates[0].reason

    def _count(self, judged: Judged) -> None:
        message, spot = judged.message, spot_of(judged.message)
        partition, offset, at = partition_of(message), offset_of(message), message.timestamp()[1]
        self._note_doubt(judged)
        self.oldest = at if self.oldest is None else min(at, self.oldest)
        for fate in judged.fates:
            agent, identity = fate.agent_name, _identity(fate)
            if not (places := self._places.get(agent)):
                continue
            erased = self._erased.holds_for(agent, spot) or identity in self._erased_ids
            # A router may read it after all, and it may be an erased event's duplicate.
            if left_out := erased or bool(judged.in_doubt and self._erased_ids):
                self.left_out[agent][partition[1]].append(offset)
            if offset >= places[partition].offset:
                continue
            counted_as = (
                "erased" if erased else "left_out" if left_out else _COUNTED_AS[fate.outcome]
            )
            if counted_as in ("runs", "signals") and identity:
                last = self._seen.get(identity)
                if last is not None and written_together(at, last, self._span):
                    counted_as = "duplicates"
                else:
                    self._seen[identity] = at
            self.counts[agent][counted_as] += 1

    def erasure_notes(self) -> Iterator[str]:
        last_at = self._erased.last_at
        if self.left_out or (last_at and self.oldest is not None and self.oldest < last_at / 1000):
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
    parts = fate.agent_name, fate.key, fate.event_id, fate.signal
    return blake2b(json.encode(parts), digest_size=12).digest()
