"""A connector's latest records. No group is joined and nothing is written."""

import heapq
from collections import deque
from collections.abc import Iterator
from datetime import datetime

import msgspec
from confluent_kafka import Message

from keylane.clock import to_datetime
from keylane.operations.connectors.fates import Fates, Judged, inbound_connector
from keylane.operations.connectors.progress import Extent, required_extent
from keylane.operations.connectors.shapes import Peeked
from keylane.project.model import Project
from keylane.router.decoding import origin_of
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, partition_of

_OUTBOUND = "No agent gets its records: read its topic with any Kafka client."
_LAST_MILLISECOND = 253_402_300_799_999  # of the year 9999


def peek(
    settings: Settings, project: Project, name: str, limit: int
) -> tuple[list[Peeked], list[str]]:
    """The records, oldest first, and what a router would warn of."""
    connector = inbound_connector(project, name, _OUTBOUND)
    with topics.connected(settings) as admin:
        extent = required_extent(admin, connector.spec.config.topic)
        fates = Fates(settings, admin, project, connector)
        latest = deque(_latest(settings, extent, limit), limit)
    return [_peeked(each) for each in fates.of(list(latest))], fates.warnings()


def _latest(settings: Settings, extent: Extent, limit: int) -> Iterator[Message]:
    """That many of each partition, by time. Markers and aborted records may fill any window."""
    found: dict[Partition, list[Message]] = {partition: [] for partition in extent.ends}
    ends, window = extent.ends, limit
    while ends := {p: e for p, e in ends.items() if e > extent.first[p] and len(found[p]) < limit}:
        starts = {p: max(extent.first[p], end - window) for p, end in ends.items()}
        read = {p: deque[Message](maxlen=limit - len(found[p])) for p in ends}
        for message in clients.read_range(settings, ends, starts):
            read[partition_of(message)].append(message)
        for partition, earlier in read.items():
            found[partition][:0] = earlier
        ends, window = starts, window * 8
    return iter(heapq.merge(*found.values(), key=lambda message: message.timestamp()[1]))


def _peeked(judged: Judged) -> Peeked:
    origin, payload = origin_of(judged.message, None), judged.payload
    return Peeked(
        topic=origin.topic,
        partition=origin.partition,
        offset=origin.offset,
        timestamp=_moment(origin.timestamp),
        payload=msgspec.Raw(msgspec.json.format(payload.text, indent=-1)) if payload else None,
        agents=judged.fates,
    )


def _moment(timestamp: int | None) -> datetime | None:
    """A producer may set any number."""
    if timestamp is None or not 0 <= timestamp <= _LAST_MILLISECOND:
        return None
    return to_datetime(timestamp * 1000)
