"""When dead letters expire. That is their topic's retention, which only a person changes."""

from datetime import datetime, timedelta
from typing import NamedTuple

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from keylane import clock
from keylane.errors import KeylaneError
from keylane.operations.letters.marks import Rank
from keylane.operations.letters.shelves import Shelf, walk
from keylane.settings import Settings
from keylane.streams import clients, topics


class Expiry(NamedTuple):
    retention: timedelta | None  # None if letters are kept for ever
    segment: timedelta

    def earliest(self, at: datetime) -> datetime | None:
        """Until when a letter that was set aside at that time is kept."""
        return None if self.retention is None else at + self.retention

    def of(self, at: datetime) -> datetime | None:
        """When Kafka is due to have deleted it, with the later letters that share its segment."""
        return None if self.retention is None else at + self.retention + self.segment


def read_expiry(settings: Settings, admin: AdminClient | None = None) -> Expiry:
    with clients.reaching(settings):
        admin = clients.admin(settings) if admin is None else admin
        config = topics.config_of(admin, settings.topic("dead-letters"))
    retention = _span(config["retention.ms"])
    return Expiry(retention, _span(config.get("segment.ms", "0")) or timedelta())


def _span(milliseconds: str) -> timedelta | None:
    """None for "never", which is also written as a huge number."""
    count = int(milliseconds)
    return timedelta(milliseconds=count) if 0 <= count <= topics.milliseconds(365_000) else None


def count_due(shelf: Shelf, days: float) -> int:
    """The open letters that are older than this."""
    oldest_kept = Rank(clock.now() // 1000 - topics.milliseconds(days), 0, 0, 0)
    return sum(1 for _ in walk(shelf, through=oldest_kept))


def set_expiry(settings: Settings, days: float) -> None:
    topic, retention = settings.topic("dead-letters"), str(topics.milliseconds(days))
    with topics.connected(settings) as admin:
        try:
            topics.set_config(admin, topic, "retention.ms", retention)
        except KafkaException as failure:
            raise KeylaneError(
                f"Kafka did not change {topic}: {failure.args[0].str().rstrip('.')}. Run this with "
                f"an administrator's credentials, or set retention.ms={retention} with its tools."
            ) from None
