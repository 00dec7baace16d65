"""The comparison of the two stores' beats, and of topics on a broker that gives no ids."""

import secrets
from contextlib import closing

import pytest
from confluent_kafka import KafkaException
from hypothesis import given
from hypothesis import strategies as st
from support.delivery import configure
from support.waiting import wait_until

from keylane.identity.database import Identity, compare
from keylane.identity.kafka import TopicInfo, amended, lost_topics, new_stamp
from keylane.streams.stamps import Beat, StampLog
from keylane.streams.topic_ids import ZERO_ID
from keylane.streams.topics import REQUIRED, ensure_topics


def topics(size, topic_id=ZERO_ID):
    return {
        name: TopicInfo(topic_id, [], size if topic_id == ZERO_ID else None) for name in REQUIRED
    }


STAMP = new_stamp(topics(0))


def stores(moves):
    """PostgreSQL's row and Kafka's beat after so many moves. A beat is counted, sent, confirmed."""
    row = Identity(STAMP.id, (moves + 2) // 3, moves // 3, False, True, False)
    return row, (moves + 1) // 3


moments = st.lists(st.integers(0, 60), min_size=3, max_size=3).map(sorted)


@given(moments)
def test_beats_between_the_reads_raise_no_alarm(moments):
    (before, _), (_, beat), (after, _) = map(stores, moments)
    assert compare(before, STAMP, beat, after) is None


@given(st.integers(0, 60), st.integers(5, 60))
def test_either_store_is_caught_once_it_lacks_a_whole_beat(then, since):
    (old_row, old_beat), (row, beat) = stores(then), stores(then + since)
    assert compare(old_row, STAMP, beat, old_row).reason.startswith("PostgreSQL is older")
    assert compare(row, STAMP, old_beat, row).reason.startswith("Kafka's topics are older")


@given(st.lists(st.integers(1, 10**9), min_size=1).map(sorted))
def test_without_ids_a_topic_is_lost_when_it_shrinks_and_never_when_it_grows(sizes):
    stamp = STAMP
    for size in sizes:
        assert not lost_topics(stamp, topics(size))
        stamp = amended(stamp, topics(size))
    assert lost_topics(stamp, topics((sizes[-1] - 1) // 2)).keys() == set(REQUIRED)


def test_ids_that_an_upgraded_broker_gives_are_kept_from_then_on():
    assert not lost_topics(STAMP, topics(0, "first"))
    assert lost_topics(amended(STAMP, topics(0, "first")), topics(0, "second"))


def test_a_beat_that_kafka_refuses_is_a_kafka_error(system):
    ensure_topics(system.settings)
    configure(system, system.settings.topic("replays"), "max.message.bytes", 100)
    with closing(StampLog(system.settings)) as log, pytest.raises(KafkaException):
        wait_until(lambda: log.add_beat(Beat(1, secrets.token_hex(500), 1, 0)))
