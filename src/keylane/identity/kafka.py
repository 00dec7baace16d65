"""Whether the topics are those that the stamp names, and the first stamp for those without."""

import uuid
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient
from msgspec import structs

from keylane import clock
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.stage import read_changelog
from keylane.streams.stamps import Stamp
from keylane.streams.topic_ids import ZERO_ID, best_id, same_topic

_WRITTEN_FOR_RUNS = ("commands", "lanes", "dispatch", "results")


class TopicInfo(NamedTuple):
    """One of the environment's topics, as Kafka has it now."""

    id: str
    partitions: list[clients.Partition]
    size: int | None  # the sum of its end offsets, where the id cannot tell it from a successor


def find_topics(admin: AdminClient, settings: Settings) -> dict[str, TopicInfo]:
    """Those that exist, by short name."""
    answers = topics.describe(admin, map(settings.topic, topics.REQUIRED))
    found = {}
    for name in topics.REQUIRED:
        try:
            described = answers[settings.topic(name)].result()
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise
            continue
        topic_id = str(described.topic_id)
        partitions = [(settings.topic(name), number) for number in range(len(described.partitions))]
        size = sum(clients.end_offsets(admin, partitions).values()) if topic_id == ZERO_ID else None
        found[name] = TopicInfo(topic_id, partitions, size)
    return found


def lost_topics(stamp: Stamp | None, found: dict[str, TopicInfo]) -> dict[str, str]:
    """What became of each topic that is not the one which the stamp names."""
    lost = {}
    for name in topics.REQUIRED:
        if (topic := found.get(name)) is None:
            lost[name] = "is missing"
        elif stamp and not (name in stamp.topics and same_topic(stamp.topics[name], topic.id)):
            lost[name] = "was deleted and created again"
        elif stamp and topic.size is not None and topic.size < stamp.floors.get(name, 0):
            lost[name] = "has fewer records than it had"
    return lost


def amended(stamp: Stamp, found: dict[str, TopicInfo]) -> Stamp:
    """With the ids that an upgraded broker has given, and a floor at each doubling of a size."""
    floors = {
        name: topic.size
        for name, topic in found.items()
        if topic.size is not None and topic.size > 2 * stamp.floors.get(name, 0)
    }
    ids = {name: best_id(topic.id, stamp.topics.get(name)) for name, topic in found.items()}
    return structs.replace(stamp, topics=ids, floors=stamp.floors | floors)


def new_stamp(found: dict[str, TopicInfo], *, born_empty: bool = False) -> Stamp:
    stamp = Stamp(id=uuid.uuid4().hex, at=clock.now(), born_empty=born_empty, topics={})
    return amended(stamp, found)


def first_stamp(admin: AdminClient, settings: Settings, found: dict[str, TopicInfo]) -> Stamp:
    """For new topics, or for those of a release that had no identity, once they are checked."""
    written = [p for name in _WRITTEN_FOR_RUNS if name in found for p in found[name].partitions]
    if not any(clients.end_offsets(admin, written).values()):
        return new_stamp(found, born_empty=True)
    stamp = new_stamp(found)
    if lost := lost_topics(None, found) or _check_positions(admin, settings, found):
        return stamp.refused(topics.describe_lost(settings, lost), lost)
    return stamp


def _check_positions(
    admin: AdminClient, settings: Settings, found: dict[str, TopicInfo]
) -> dict[str, str]:
    """The topics that the positions show lost. Schedulers may be running, so order matters.

    Each lower bound is read before the positions, and each upper bound after them.
    """
    commands = found["commands"].partitions
    first = clients.first_offsets(admin, commands)
    dispatched = {n for _, n in found["dispatch"].partitions if _has_history(admin, settings, n)}
    positions = read_changelog(admin, settings, found["lanes"].partitions)
    ends = clients.end_offsets(admin, commands)
    for partition in commands:
        position = positions.get(number := partition[1])
        if position is None and (first[partition] or number in dispatched):
            return {"lanes": "has lost the scheduler's state"}
        if position is not None and not first[partition] <= position <= ends[partition]:
            return {"commands": "does not hold the offset that the scheduler has reached"}
    if positions and not any(clients.end_offsets(admin, found["positions"].partitions).values()):
        return {"positions": "has lost the routers' positions"}
    return {}


def _has_history(admin: AdminClient, settings: Settings, number: int) -> bool:
    """Whether a decision was ever committed there. An aborted transaction takes offsets too."""
    partition = settings.topic("dispatch"), number
    if clients.first_offsets(admin, [partition])[partition]:
        return True
    return any(clients.read_batches(settings, clients.end_offsets(admin, [partition])))
