"""Telling a topic from an earlier one of the same name, by its id.

A broker that has no ids reports the zero id for every topic: Kafka before protocol 2.8, and older
Redpanda. An upgrade gives the same topic a real id, and a downgrade takes it away again.
"""

ZERO_ID = "AAAAAAAAAAAAAAAAAAAAAA"


def same_topic(one: str, other: str) -> bool:
    """False only if the ids prove that the topic was created again. The zero id proves nothing."""
    return one == other or ZERO_ID in (one, other)


def best_id(reported: str, earlier: str | None) -> str:
    """The id to remember. A real one outlasts the zero id, so that it can still prove a change."""
    return earlier if reported == ZERO_ID and earlier else reported
