"""Reads what is left on Keylane's topics: lanes, commands, decisions, results and receipts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import Message, TopicPartition
from msgspec import Raw, Struct

from keylane import clock
from keylane.health.evidence import EFFECT_CONCERN
from keylane.lanes import rules
from keylane.messages.commands import Command
from keylane.messages.dispatch import Dispatch
from keylane.messages.reading import BadReceipt, read_receipt
from keylane.messages.receipts import Effect, Status, Wait
from keylane.messages.results import ENDED, Ending, Source
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import Partition
from keylane.streams.job import decoded
from keylane.streams.stage import read_changelog

_decode_row = msgspec.json.Decoder(tuple[int, int | None, str, rules.Row]).decode
_decode_command: Callable[[bytes], Command] = msgspec.json.Decoder(Command).decode
_decode_decision: Callable[[bytes], Dispatch] = msgspec.json.Decoder(Dispatch).decode


class RunOutcome(Struct, gc=False):
    """What a recovery needs of a result."""

    run_id: str
    agent_name: str
    status: Ending
    ended_at: datetime
    output: Raw = Raw(b"null")
    error: str | None = None
    source: Source | None = None
    context: dict[str, Any] = {}
    key: str | None = None


decode_outcome = msgspec.json.Decoder(RunOutcome).decode


class StoredRow(NamedTuple):
    partition: int
    row: rules.Row


class RunReceipts:
    """A run's latest receipts: its end, and one for each effect and wait."""

    agent = ""
    end: Status | None = None

    def __init__(self) -> None:
        self.effects: dict[str, Effect] = {}
        self.waits: dict[str, Wait] = {}

    def add(self, receipt: object) -> None:
        if isinstance(receipt, Status) and receipt.status in ENDED:
            self.end = receipt
        elif isinstance(receipt, Effect):
            earlier = self.effects.get(receipt.operation_id, receipt)
            self.effects[receipt.operation_id] = max(earlier, receipt, key=_weight)
        elif isinstance(receipt, Wait):
            known = self.waits.get(receipt.wait_id, receipt)
            self.waits[receipt.wait_id] = max(known, receipt, key=lambda wait: wait.at)

    def unsettled(self) -> list[Effect]:
        return [each for each in self.effects.values() if each.state in ("attempted", "unknown")]

    def outliving(self) -> list[Wait]:
        return [each for each in self.waits.values() if each.outlives and each.state == "open"]


def _weight(receipt: Effect) -> tuple[datetime, int]:
    return receipt.at, EFFECT_CONCERN[receipt.state]


class TopicReader:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admin = clients.admin(settings)

    def partitions(self, name: str) -> list[Partition]:
        return clients.partitions_of(self.admin, self.settings.topic(name))

    def ends(self, name: str) -> dict[int, int]:
        ends = clients.end_offsets(self.admin, self.partitions(name))
        return {number: end for (_, number), end in ends.items()}

    def read(
        self, name: str, *, since: int = 0, starts: dict[int, int] | None = None
    ) -> Iterator[Message]:
        """A topic's committed records: all, or from a time, or from these offsets."""
        ends = clients.end_offsets(self.admin, self.partitions(name))
        first = clients.first_offsets(self.admin, ends)
        begin = clients.offsets_at(self.admin, ends, since) if since > 0 else first
        begin |= {p: max(first[p], starts[p[1]]) for p in ends if starts and p[1] in starts}
        for batch in clients.read_batches(self.settings, ends, starts=begin):
            yield from batch

    def lanes(self) -> tuple[dict[str, StoredRow], dict[int, int]]:
        """The scheduler's rows, and its positions."""
        rows: dict[str, StoredRow] = {}

        def note(message: Message) -> None:
            key = (message.key() or b"").decode()
            if message.value() is None:
                rows.pop(key, None)
            else:
                rows[key] = StoredRow(message.partition() or 0, decoded(_decode_row, message)[3])

        return rows, read_changelog(self.admin, self.settings, self.partitions("lanes"), note)

    def commands(self, positions: dict[int, int]) -> Iterator[Command]:
        """Those from these offsets on."""
        return map(partial(decoded, _decode_command), self.read("commands", starts=positions))

    def decisions(self) -> Iterator[Dispatch]:
        return map(partial(decoded, _decode_decision), self.read("dispatch"))

    def results(self, since: int) -> Iterator[RunOutcome]:
        for message in self.read("results", since=since):
            with suppress(ValueError, RecursionError):
                yield decode_outcome(message.value() or b"")

    def results_complete_since(self) -> int:
        """Before this time, retention may have removed a run's result."""
        first = clients.first_offsets(self.admin, self.partitions("results"))
        ends = clients.end_offsets(self.admin, first)
        times = [0]
        for partition in (partition for partition, offset in first.items() if offset):
            batches = clients.read_batches(self.settings, {partition: ends[partition]})
            batch = next(batches, None) if ends[partition] > first[partition] else None
            times.append(batch[0].timestamp()[1] * 1000 if batch else clock.now())
        return max(times)

    def receipts(
        self, since: int, in_full: Collection[str], if_unsettled: Collection[str]
    ) -> dict[str, RunReceipts]:
        """By run id. Runs of the second kind are kept only while an effect or approval is open."""
        found: dict[str, RunReceipts] = defaultdict(RunReceipts)
        for message in self.read("health", since=since):
            run_id = (message.key() or b"").rpartition(b"/")[2].decode(errors="replace")
            if run_id not in in_full and run_id not in if_unsettled:
                continue
            with suppress(BadReceipt):
                receipt = read_receipt(message.value() or b"")
                found[run_id].agent = receipt.workflow_id
                found[run_id].add(receipt)
                if run_id not in in_full and not (
                    found[run_id].unsettled() or found[run_id].outliving()
                ):
                    del found[run_id]
        return dict(found)

    def only_queued(self, agents: Collection[str]) -> dict[str, str]:
        """The agent of each run whose last receipt is a `queued`."""
        found: dict[str, str] = {}
        for message in self.read("health"):
            with suppress(BadReceipt):
                receipt = read_receipt(message.value() or b"")
                found.pop(receipt.run_id, None)
                queued = isinstance(receipt, Status) and receipt.status == "queued"
                if queued and receipt.workflow_id in agents:
                    found[receipt.run_id] = receipt.workflow_id
        return found

    def group_offsets(self, group: str, partitions: list[Partition]) -> dict[Partition, int]:
        """They trail a router's positions by two seconds at most, and outlive `positions`."""
        with closing(clients.consumer(self.settings, self.settings.topic(group))) as reader:
            stored = reader.committed([TopicPartition(*p) for p in partitions], clients.TIMEOUT)
        return {(each.topic, each.partition): each.offset for each in stored if each.offset >= 0}
