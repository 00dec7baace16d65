"""What the aggregator's handler does over minutes and months. Time is its argument."""

import json

from confluent_kafka import Message
from support.receipts import NOON, receipt

from keylane import clock
from keylane.health.aggregator import Aggregator, EvidenceRow
from keylane.settings import Settings
from keylane.streams.output import Batch
from keylane.streams.rows import RowStore
from keylane.streams.table import ChangelogTable

DAY = 86400


class Partition:
    def __init__(self):
        self.handler = Aggregator(Settings(retention_days=30))
        self.table = ChangelogTable(RowStore(2**20), EvidenceRow)

    def at(self, seconds, *records):
        """The values written when these receipts arrive, so many seconds after noon."""
        now = clock.from_datetime(NOON) + seconds * clock.SECOND
        out = Batch("aggregator", "dead-letters", 2**20)
        messages = [Message(value=json.dumps(each).encode()) for each in records]
        self.handler.handle(messages, self.table, out, now)
        self.handler.wake(self.table.due(now, 100), self.table, out, now)
        self.table.changes()
        self.table.commit()
        self.topics = [topic for topic, *_ in out.records]
        return [value and json.loads(value) for _, value, *_ in out.records]


def test_newer_evidence_is_written_at_most_twice_a_minute():
    partition = Partition()
    [first] = partition.at(0, receipt("status", status="running"))
    assert partition.at(5, receipt("progress", 5, milestone="rows", value=7)) == []
    [second] = partition.at(30)
    assert second["evidence"]["progress"]["value"] == 7
    assert (second["verdict"], second["at"]) == (first["verdict"], first["at"])
    assert partition.at(200, receipt("status", status="running")) == []


def test_a_duplicate_never_revives_a_run_however_late():
    partition = Partition()
    started = receipt("status", -5, status="running")
    partition.at(0, started, receipt("status", status="completed"))
    assert partition.at(30 * DAY - 1) == []
    assert partition.at(30 * DAY) == [None]
    assert partition.at(31 * DAY, started) == []
    assert partition.at(60 * DAY) == []
    assert partition.table.get("w/r") is None
    assert partition.at(61 * DAY, started) == [started]
    assert partition.topics == ["dead-letters"]
    [delayed] = partition.at(61 * DAY, receipt("status", 1, "other", status="failed"))
    assert delayed["verdict"] == "failed"


def test_a_resolved_false_success_is_written_at_once_and_evicted_in_time():
    partition = Partition()
    failed = receipt("deliverable", check="a", passed=False, method="deterministic")
    [false] = partition.at(0, failed, receipt("status", status="completed"))
    resolution = receipt("status", status="completed", resolved_by="b", proven=True)
    [resolved] = partition.at(1, resolution)
    assert (resolved["resolved_by"], resolved["at"]) == ("b", false["at"])
    assert partition.at(2, resolution) == []
    assert partition.at(30 * DAY + 1) == [None]
