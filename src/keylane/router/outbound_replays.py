"""Replays of results that must be encoded again, which only their topic's own loop can do.

A request on `replays` commits with the letter's mark, and the loop's position on `replays` with
the record that it writes. The request only points at its letter, since that topic never expires.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, cast

import msgspec
from confluent_kafka import Message

from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import offset_of
from keylane.streams.job import decoded
from keylane.streams.output import headers_of

_NEAR = 1000  # it is quicker to read this many letters than to seek past them


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """The place of the letter. `at` is its timestamp: offsets start again in a remade topic."""

    v: Literal[1] = 1
    partition: int
    offset: int
    at: int


_decode = msgspec.json.Decoder(Request).decode


def request_prefix(topic: str) -> bytes:
    """Of the keys of the requests that are for this outbound topic."""
    return f"resend/{topic}/".encode()


def letters_for(settings: Settings, requests: Sequence[Message]) -> list[Message | None]:
    """Each one's result, as it was on `results`. None if its letter has expired."""
    if not requests:
        return []
    wanted = [decoded(_decode, message) for message in requests]
    offsets = defaultdict(set)
    for each in wanted:
        offsets[each.partition].add(each.offset)
    topic, found = settings.topic("dead-letters"), {}
    with clients.reaching(settings):
        admin = clients.admin(settings)
        partitions = clients.partitions_of(admin, topic)
        firsts = clients.first_offsets(admin, partitions)
        ends = clients.end_offsets(admin, partitions)
        for partition in partitions:
            _, number = partition
            left = sorted(n for n in offsets[number] if firsts[partition] <= n < ends[partition])
            while near := [n for n in left if n < left[0] + _NEAR]:
                stretch = {partition: near[-1] + 1}, {partition: near[0]}
                for letter in clients.read_range(settings, *stretch):
                    if (offset := offset_of(letter)) in offsets[number]:
                        place = Request(partition=number, offset=offset, at=letter.timestamp()[1])
                        found[place] = cast(Message, _Result(letter))
                left = left[len(near) :]
    return [found.get(each) for each in wanted]


class _Result:
    """A letter, as the record that it was made of. So it can be set aside again as that."""

    def __init__(self, letter: Message) -> None:
        self.key, self.value, self.headers = letter.key, letter.value, letter.headers
        self._fields = {name: text or b"" for name, text in headers_of(letter)}

    def topic(self) -> str:
        return self._fields["keylane-topic"].decode()

    def partition(self) -> int:
        return int(self._fields["keylane-partition"])

    def offset(self) -> int:
        return int(self._fields["keylane-offset"])

    def timestamp(self) -> tuple[int, int]:
        return 0, int(self._fields["keylane-timestamp"])
