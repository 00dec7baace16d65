"""A member's partitions."""

from confluent_kafka import TopicPartition

from keylane.streams import clients
from keylane.streams.assignment import Assignment


def test_an_assignment_that_arrives_with_the_close_is_ignored(settings):
    consumer, restored = clients.consumer(settings, settings.topic("closing")), []
    assignment = Assignment(consumer, lambda partitions, _: restored.append(partitions))
    assignment.close()
    assignment._assigned(consumer, [TopicPartition(settings.topic("commands"), 0)])
    assert (restored, assignment.restoring) == ([], False)
