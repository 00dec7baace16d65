"""Tells Kafka what it lacks: receipts through the outbox, and results as records to be written."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Raw

from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.journal.changes import Change
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.recorder import result_of
from keylane.journal.values import MAX_PUBLISHED_BYTES
from keylane.messages.commands import Finish
from keylane.messages.results import SOURCE_KEY_HEADER
from keylane.recovery import reports
from keylane.recovery.runs import Runs
from keylane.recovery.topic_reader import RunReceipts
from keylane.settings import Settings
from keylane.streams.handler import Headers
from keylane.streams.output import ANY_PARTITION, KafkaRecord


class Republisher:
    def __init__(
        self, settings: Settings, runs: Runs, receipts: Mapping[str, RunReceipts], now: int
    ) -> None:
        """`receipts`: those that Kafka has, by run id."""
        self.results: list[KafkaRecord] = []
        self._topic, self._artifacts = settings.topic("results"), Artifacts(settings)
        self._runs, self._receipts, self._now = runs, receipts, now

    def restate(self, ids: set[str], owed: set[str], finishes: Mapping[str, Finish]) -> None:
        """These runs' receipts, and the results of the `owed` ones."""
        self._runs.apply(self._from_journals(ids | owed, owed - finishes.keys()))
        for run_id in owed & finishes.keys():
            self._add_result(run_id, finishes[run_id].result, finishes[run_id].source_key)

    def fail_lost(self, ids: Iterable[str]) -> None:
        """Only a receipt can still name such a run's agent."""
        ends = []
        for run_id in filter(self._receipts.__contains__, ids):
            agent = self._receipts[run_id].agent
            self._add_result(run_id, reports.lost_result(agent, run_id, self._now), None)
            ends.append(reports.status(agent, run_id, "failed", self._now))
        self._runs.apply(Change("", outgoing=[end]) for end in ends)

    def cancel_abandoned(self, agents: Mapping[str, str]) -> None:
        """By run id. Their events have other runs, so these get no result."""
        ends = (reports.status(agent, id, "cancelled", self._now) for id, agent in agents.items())
        self._runs.apply(Change("", outgoing=[end]) for end in ends)

    def _from_journals(self, ids: set[str], with_result: set[str]) -> Iterator[Change]:
        decided = self._runs.decisions()
        for run_id, rows in self._runs.journals(ids):
            reported = self._receipts.get(run_id) or RunReceipts()
            yield Change(run_id, outgoing=reports.restated(rows, decided, reported, self._now))
            if run_id in with_result:
                record = SalvagedRecord(rows)
                result = msgspec.json.encode(result_of(record, self._output(record)))
                self._add_result(run_id, Raw(result), record.event.source_key)

    def _output(self, record: Record) -> object:
        """As a result carries it. An artifact that is too large, or is lost, is referred to."""
        if not record.ended:
            return None
        output = record.ended.output
        if output.artifact and output.artifact.size <= MAX_PUBLISHED_BYTES:
            with suppress(ArtifactError):
                return Raw(self._artifacts.read_bytes(output.artifact))
        return output.artifact or output.json

    def _add_result(self, run_id: str, result: Raw, source_key: bytes | None) -> None:
        headers: Headers | None = None if source_key is None else [(SOURCE_KEY_HEADER, source_key)]
        self.results.append((self._topic, bytes(result), run_id.encode(), ANY_PARTITION, headers))
