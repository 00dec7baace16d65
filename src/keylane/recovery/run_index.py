"""Which source records have had their run, when the routers' positions cannot tell. No I/O.

A topic that was restored or created again gives old offsets to new records, so a record is known
by its offset and its timestamp together.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from keylane.messages.results import Source


class _IndexedRun(NamedTuple):
    run_id: str
    agent: str
    timestamp: int | None  # the record's, in milliseconds
    exact: bool  # or else only the latest that it can be

    def fits(self, timestamp: int | None) -> bool:
        if timestamp is None or self.timestamp is None:
            return True
        return timestamp == self.timestamp if self.exact else timestamp <= self.timestamp


class _Span(NamedTuple):
    first: int
    last: int
    latest: int  # timestamp


class ReadProgress(NamedTuple):
    """What else is known of one agent's reading of one partition."""

    position: int  # it had read this far, at least
    certain: bool  # and no further, as far as Kafka knows
    since: int  # older records are history that it skipped, unless it is known to have read on
    others: Collection[str]  # the topic's other agents. Any other name is one that this agent had


class RunIndex:
    def __init__(self, *, lost_in_transit: bool, kept_since: int) -> None:
        """`lost_in_transit`: some events that were routed may have come to nothing.

        `kept_since`: the run of a later record, in milliseconds, has not been removed by retention.
        """
        self.lost_in_transit = lost_in_transit
        self._kept_since = kept_since
        self._runs: dict[Source, list[_IndexedRun]] = defaultdict(list)
        self._spans: dict[tuple[str, int], dict[str, _Span]] = defaultdict(dict)

    def add(
        self, run_id: str, agent: str, source: Source, timestamp: int | None, *, exact: bool = True
    ) -> None:
        self._runs[source].append(_IndexedRun(run_id, agent, timestamp, exact))
        spans, offset = self._spans[source.topic, source.partition], source.offset
        first, last, latest = spans.get(agent) or (offset, offset, 0)
        spans[agent] = _Span(min(first, offset), max(last, offset), max(latest, timestamp or 0))

    def runs(self, source: Source, timestamp: int | None) -> dict[str, str]:
        """The record's runs, by agent."""
        return {m.agent: m.run_id for m in self._runs.get(source, ()) if m.fits(timestamp)}

    def run_of(self, source: Source, timestamp: int | None, progress: ReadProgress) -> str | None:
        runs = self.runs(source, timestamp)
        return next((runs[agent] for agent in runs if agent not in progress.others), None)

    def was_passed(self, source: Source, timestamp: int | None, progress: ReadProgress) -> bool:
        """Whether a router had got beyond it."""
        return source.offset < progress.position or any(
            source.offset <= span.last and (timestamp or 0) <= span.latest
            for span in self._spans_of(source, progress)
        )

    def knows_progress(self, source: Source, progress: ReadProgress) -> bool:
        """Whether anything tells how far the partition had been read."""
        return progress.certain or progress.position > 0 or bool(self._spans_of(source, progress))

    def is_new(self, source: Source, timestamp: int | None, progress: ReadProgress) -> bool:
        """Whether a router has yet to read it."""
        return not self.was_passed(source, timestamp, progress) and (
            progress.certain
            or progress.position > 0
            or self._after_start(source, timestamp, progress)
        )

    def needs_run(self, source: Source, timestamp: int | None, progress: ReadProgress) -> bool:
        if self.run_of(source, timestamp, progress):
            return False
        return self.may_be_missed(source, timestamp, progress)

    def may_be_missed(self, source: Source, timestamp: int | None, progress: ReadProgress) -> bool:
        """Whether it has yet to be read, or what was made of it may have been lost."""
        return self.is_new(source, timestamp, progress) or (
            self.lost_in_transit
            and self._after_start(source, timestamp, progress)
            and (timestamp or 0) >= self._kept_since
        )

    def _after_start(self, source: Source, timestamp: int | None, progress: ReadProgress) -> bool:
        spans = self._spans_of(source, progress)
        return (timestamp or 0) >= progress.since or any(source.offset > s.first for s in spans)

    def _spans_of(self, source: Source, progress: ReadProgress) -> list[_Span]:
        spans = self._spans.get((source.topic, source.partition), {})
        return [span for agent, span in spans.items() if agent not in progress.others]
