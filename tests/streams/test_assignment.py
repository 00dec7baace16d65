"""A member's partitions."""

import queue
from contextlib import closing

from confluent_kafka import TopicPartition

from keylane.streams import clients
from keylane.streams.assignment import Assignment


def test_an_assignment_that_arrives_with_the_close_is_ignored(settings):
    consumer, restored = clients.consumer(settings, settings.topic("closing")), []
    assignment = Assignment(consumer, lambda partitions, _: restored.append(partitions))
    assignment.close()
    assignment._assigned(consumer, [TopicPartition(settings.topic("commands"), 0)])
    assert (restored, assignment.restoring) == ([], False)


def test_a_restoration_does_not_go_on_for_a_partition_that_has_left(settings):
    consumer, asked = clients.consumer(settings, settings.topic("shrinking")), queue.SimpleQueue()

    def restore(partitions, cancel):
        asked.put(([number for _, number in partitions], cancel))
        cancel.wait(60)
        return {}

    both = [TopicPartition(settings.topic("commands"), number) for number in (0, 1)]
    with closing(Assignment(consumer, restore)) as assignment:
        assignment._assigned(consumer, both)
        first, cancel = asked.get(timeout=60)
        assignment._revoked(consumer, both[:1])
        assert (first, cancel.is_set(), asked.get(timeout=60)[0]) == ([0, 1], True, [1])
