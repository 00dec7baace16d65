"""Which agents share a position on a topic, because one took the other's place. No I/O.

A router begins each partition at the furthest offset of those who share it, and moves them all.
So whichever deployment has the partition, an event goes to one of them, and to no other.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Set

from keylane.project.renames import Names
from keylane.router.position_records import (
    Connection,
    Position,
    PositionKey,
    Reading,
    Start,
    Topology,
)

Shares = Mapping[str, Set[str]]  # on one topic: for each agent, those that it shares with
Connectors = Mapping[str, Set[str]]  # on one topic: each agent's connectors


def connectors_by_topic(topology: Topology) -> defaultdict[tuple[str, str], dict[str, set[str]]]:
    """By role and topic."""
    found: defaultdict[tuple[str, str], dict[str, set[str]]] = defaultdict(dict)
    for each in topology.connections:
        found[each.role, each.topic].setdefault(each.agent, set()).add(each.connector)
    return found


def replacements(
    had: Connectors, has: Connectors, started: Collection[str], names: Names
) -> dict[str, set[str]]:
    """For each agent that takes others' place on a topic, those others.

    A rename pairs first, then a connector's name. Those still left are paired if the connector
    was replaced too. `started` are the agents that have ever been given a start on the topic.
    """
    pairs = {agent: set(names.others(agent)).intersection(started) for agent in has}
    left = {agent for agent in had if agent not in has and agent in started}
    old, new = set().union(*had.values()), set().union(*has.values())

    def same_connector(joiner: str, leaver: str) -> bool:
        return bool(has[joiner] & had[leaver])

    def replaced_connector(joiner: str, leaver: str) -> bool:
        return bool(has[joiner] - old and had[leaver] - new)

    for belong in (same_connector, replaced_connector):
        left = left.difference(*pairs.values())
        for agent in has.keys() - had.keys():
            pairs[agent] = pairs[agent] or {each for each in left if belong(agent, each)}
    return {agent: others for agent, others in pairs.items() if others}


def shares_after(
    shares: Shares, had: Collection[str], has: Collection[str], replaced: Shares
) -> dict[str, set[str]]:
    """Sharing passes along a chain, and ends between agents that are deployed together."""
    after = defaultdict(set, {agent: set(others) for agent, others in shares.items()})
    taken = set().union(*(after[agent] for agent in has if agent in had))
    for agent in has:
        if agent not in had:  # these have moved on without it, with an agent that stayed
            after[agent] -= taken
        for other in replaced.get(agent, ()):
            after[agent] |= {other, *shares.get(other, ())}
            after[other].add(agent)
        after[agent].difference_update(has)
    return dict(after)


def start_in_place_of(
    reading: Reading, other: Start, positions: Mapping[PositionKey, Position]
) -> Start:
    """The start that is where another agent has got to."""
    agent = other.reading.agent
    reached = {
        key.partition: position
        for key, position in positions.items()
        if (key.role, key.topic) == (reading.role, reading.topic) and agent in position.offsets
    }
    if not reached:
        return Start(reading=reading, topic_id=other.topic_id, offsets=other.offsets)
    topic_id = reached[min(reached)].topic_id
    offsets = [
        reached[number].offsets[agent] if number in reached else other.offset(topic_id, number)
        for number in range(max(len(other.offsets), max(reached) + 1))
    ]
    return Start(reading=reading, topic_id=topic_id, offsets=offsets)


def likely_topology(
    started: Collection[Reading], positions: Mapping[PositionKey, Position], own: Topology
) -> Topology:
    """For when none is stored, as after 0.1.0. An agent that others have passed had already left.

    This router's own agents count as connected if they ever were: one may just be catching up.
    """
    passed = set(_passed(positions)) - {Reading(c.role, c.topic, c.agent) for c in own.connections}
    connected = [reading for reading in started if reading not in passed]
    return Topology([], [Connection(each.role, each.topic, each.agent, "") for each in connected])


def _passed(positions: Mapping[PositionKey, Position]) -> Iterator[Reading]:
    for key, position in positions.items():
        furthest = max(position.offsets.values(), default=0)
        for agent, offset in position.offsets.items():
            if offset < furthest:
                yield Reading(key.role, key.topic, agent)
