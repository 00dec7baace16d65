"""Counting the records behind a position.

Offsets alone cannot tell: a transaction's marker and an aborted record each have one too.
"""

from collections.abc import Callable
from contextlib import closing

from confluent_kafka import Message

from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import Partition, offset_of, partition_of

MAX_RECORDS = 10_000
MAX_BYTES = 16 * 2**20


def count_behind(
    settings: Settings,
    positions: dict[Partition, int],
    ends: dict[Partition, int],
    concerns: Callable[[Message], bool],
) -> tuple[int, bool]:
    """The count, and whether it is exact. Past the limits, the rest is taken to be like it."""
    count = read = size = 0
    reached = dict(positions)
    with closing(clients.read_batches(settings, ends, starts=positions)) as batches:  # type: ignore[type-var]
        for message in (message for batch in batches for message in batch):
            if (offset := offset_of(message)) >= ends[partition := partition_of(message)]:
                continue
            if read >= MAX_RECORDS or size >= MAX_BYTES:
                passed = sum(reached[each] - positions[each] for each in ends)
                return count * sum(ends[each] - positions[each] for each in ends) // passed, False
            count, read, size = count + concerns(message), read + 1, size + len(message)
            reached[partition] = offset + 1
    return count, True
