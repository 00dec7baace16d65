"""The letters whose records a rewind has read again. Replayed too, they would run twice."""

from functools import cached_property

from keylane.operations.dead_letters import Stored
from keylane.operations.letters.marks import place_of
from keylane.router.position_records import Rewind
from keylane.router.start_log import StartLog
from keylane.settings import Settings
from keylane.streams import clients


class Rewinds:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def _log(self) -> StartLog:
        log = StartLog(self._settings)
        log.catch_up(clients.admin(self._settings))
        return log

    def supersede(self, stored: Stored, agent: str) -> bool:
        """The agent has had a run or a newer letter for it, or its condition has left it out."""
        if stored.origin.topic == self._settings.topic("events"):
            return False
        original = self._log.names.original
        return any(
            topic == stored.origin.topic
            and original(agent) in map(original, rewind.agents)
            and _covers(rewind, stored, agent)
            for topic, rewind in self._log.rewinds
        )


def _covers(rewind: Rewind, stored: Stored, agent: str) -> bool:
    origin, place, superseded = stored.origin, place_of(stored.letter), rewind.superseded
    if superseded is None or origin.partition not in rewind.offsets:
        return False
    return (
        place.place < superseded.ends.get(place.part, 0)
        and place.at <= superseded.at
        and origin.offset >= rewind.offsets[origin.partition]
        and (origin.timestamp is None or origin.timestamp >= superseded.oldest)
        and origin.offset not in rewind.left_out.get(agent, {}).get(origin.partition, ())
    )
