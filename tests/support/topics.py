"""Reading a topic as a user's consumer should."""

import json
import secrets

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition


class Reader:
    """Gathers a topic's committed records from its start. The topic need not exist yet."""

    def __init__(self, bootstrap, topic):
        self._topic = topic
        self._assigned = set()
        self._messages = []
        self._values = []
        self._decoded = 0
        self._consumer = Consumer(
            {
                "bootstrap.servers": bootstrap,
                "group.id": f"reader-{secrets.token_hex(5)}",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": 100,
                "fetch.queue.backoff.ms": 10,
                "log_level": 0,
            }
        )

    def messages(self):
        """All that have arrived so far. To see a particular one, wait for it."""
        if not self._assigned:
            self._assign()
        while batch := self._consumer.consume(10_000, 0):
            self._messages += [message for message in batch if not message.error()]
        return list(self._messages)

    def values(self):
        """The same, as JSON, without tombstones."""
        new = self.messages()[self._decoded :]
        self._values += [json.loads(each.value()) for each in new if each.value() is not None]
        self._decoded += len(new)
        return list(self._values)

    def close(self):
        self._consumer.close()

    def _assign(self):
        topic = self._consumer.list_topics(self._topic, timeout=30).topics[self._topic]
        self._assigned = set(topic.partitions)
        self._consumer.assign(
            [TopicPartition(self._topic, number, OFFSET_BEGINNING) for number in self._assigned]
        )
