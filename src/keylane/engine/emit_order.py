"""Which of the records with one topic and key a run's code has put before the next.

A retry may take over an inherited record only if Kafka has it behind those. Otherwise it would
leave the key in an earlier state. Branches that run side by side put theirs in no order.
"""

from bisect import insort
from collections import defaultdict
from typing import NamedTuple

# The tasks that lead to the running one, each as its number and the turn in which it was started.
Branch = tuple[tuple[int, int], ...]


class Place(NamedTuple):
    branch: Branch
    turn: int  # the time of the latest outcome that the code has been handed

    def follows(self, earlier: "Place") -> bool:
        for own, other in zip(self.branch, earlier.branch, strict=False):
            if own != other:
                return earlier.turn <= own[1]
        return True


class EmitOrder:
    def __init__(self) -> None:
        self._emitted: dict[tuple[str, bytes], list[tuple[int, Place]]] = defaultdict(list)

    def last_before(self, topic: str, key: bytes, place: Place) -> int:
        """When the last of the records that the code has put before this place was stored."""
        emitted = reversed(self._emitted[topic, key])
        return next((at for at, earlier in emitted if place.follows(earlier)), 0)

    def add(self, topic: str, key: bytes, place: Place, stored_at: int) -> None:
        insort(self._emitted[topic, key], (stored_at, place))
