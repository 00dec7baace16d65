"""Rewinds: taking agents back in a partition, so that they get its history again. No I/O.

A command only asks. The partition's owner applies the rewind as it restores the partition, and
stores that it has done so in the transaction that moves the position. So it happens exactly once.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set

import msgspec
from msgspec import structs

from keylane.messages.commands import Signal, Submit
from keylane.router.position_records import (
    REWOUND,
    Position,
    PositionKey,
    Rerun,
    Rewind,
    Rewound,
    position_record,
)
from keylane.streams.output import KafkaRecord
from keylane.streams.topic_ids import same_topic

_decode_submit = msgspec.json.Decoder(Submit | Signal).decode


def rewound_key(topic: str, partition: int) -> PositionKey:
    return PositionKey(REWOUND, topic, partition)


class Reruns:
    """What rewinds have done to one partition, for these agents and the names that follow each."""

    def __init__(
        self,
        key: PositionKey,
        topic_id: str,
        saved: Position | None,
        followers: Mapping[str, Set[str]],
    ) -> None:
        self._key, self._topic_id, self._followers = key, topic_id, followers
        kept = saved.rewound if saved and same_topic(saved.topic_id, topic_id) else None
        self._saved = kept = kept or Rewound()
        self._applied, self._reruns = set(kept.applied), dict(kept.reruns)
        self._of_agent: dict[str, Rerun] = {}
        followed = Counter(name for names in followers.values() for name in names)
        for agent, names in followers.items():
            # Several agents that came in place of one do not share with each other.
            own = [agent, *(name for name in names if followed[name] == 1)]
            if found := [kept.reruns[name] for name in own if name in kept.reruns]:
                self._set(agent, max(found, key=lambda rerun: (rerun.resume, rerun.rewind)))

    def apply(
        self, rewinds: Iterable[tuple[str, Rewind]], offsets: Mapping[str, int], first: int
    ) -> dict[str, int]:
        """The offsets after the rewinds that have yet to be applied. None moves forward."""
        offsets, number = dict(offsets), self._key.partition
        for topic, rewind in rewinds:
            if topic != self._key.topic or not same_topic(rewind.topic_id, self._topic_id):
                continue
            due = {name for name in rewind.agents if (rewind.id, name) not in self._applied}
            for agent, followers in self._followers.items():
                if not (names := due & {agent, *followers}):
                    continue
                self._applied.update((rewind.id, name) for name in names)
                at, earlier = offsets[agent], self._of_agent.get(agent)
                own = (rewind.left_out.get(name, {}).get(number, ()) for name in names)
                left_out = frozenset[int]().union(*own)
                left_out |= earlier.left_out if earlier else frozenset()
                if (back := max(first, rewind.offsets.get(number, at))) < at:
                    until = self.reached(agent, at)
                    offsets[agent] = back
                    self._set(agent, Rerun(rewind.id, until, until, left_out))
                elif earlier:
                    self._set(agent, structs.replace(earlier, left_out=left_out))
        return offsets

    def _set(self, agent: str, rerun: Rerun) -> None:
        self._of_agent[agent] = rerun
        self._reruns |= dict.fromkeys((agent, *self._followers[agent]), rerun)

    def reached(self, agent: str, offset: int) -> int:
        """How far an agent that is at this offset has ever been."""
        rerun = self._of_agent.get(agent)
        return max(offset, rerun.resume) if rerun else offset

    def covers(self, offset: int) -> bool:
        """Whether a record from here on may be history to some agent."""
        return any(offset < rerun.resume for rerun in self._of_agent.values())

    def wanted(self, offset: int, agents: Sequence[str]) -> dict[str, str | None]:
        """Those that are to get this record, each with the rewind that brings it, if one does."""
        found: dict[str, str | None] = {}
        for agent in agents:
            rerun = self._of_agent.get(agent)
            if rerun is None or offset >= rerun.resume:
                found[agent] = None
            elif offset < rerun.until and offset not in rerun.left_out:
                found[agent] = rerun.rewind
        return found

    def resume_at(self, agent: str, offset: int) -> None:
        """After its history, the agent passes over all before this offset."""
        rerun = self._of_agent[agent]
        self._set(agent, structs.replace(rerun, resume=max(rerun.resume, offset)))

    def record(self) -> tuple[bytes, bytes, int] | None:
        """What must be stored with the position, if anything has changed."""
        rewound = Rewound(frozenset(self._applied), self._reruns)
        if rewound == self._saved:
            return None
        return position_record(self._key, Position(1, self._topic_id, {}, rewound=rewound))


def marked(record: KafkaRecord, rewinds: Mapping[str, str | None], timestamp: int) -> KafkaRecord:
    """A command that names its agent's rewind, so that no earlier run makes it a duplicate."""
    topic, value, key, partition, headers = record
    submit = _decode_submit(value or b"")
    rewind = rewinds[submit.event.agent]
    written_at = timestamp if rewind and timestamp >= 0 else None
    event = structs.replace(submit.event, rewind=rewind, written_at=written_at)
    return topic, msgspec.json.encode(structs.replace(submit, event=event)), key, partition, headers
