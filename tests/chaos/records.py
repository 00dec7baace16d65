"""What the checker judges by, read with nothing of Keylane's: topics and the destination's file."""

import secrets
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
from chaos.agents import ORIGINALS, SIGNALS, TICKING, TOGETHER
from chaos.together.records import Letter, Run, Sent, Together, place
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from msgspec import Struct

SECOND = 10**9
NEVER = 2**63
PIDS = 10**7  # every `pid` here is the system's, plus its process's start time in these units


class Event(Struct, gc=False):
    key: str
    n: int
    fate: str | None = None
    agent: str = ""
    after_results: bool = False  # its sender had been told the end of every earlier run of its key
    sent: int = 0  # just before it was produced, if its agent is one of `FLOW`
    tenant: str | None = None
    priority: int = 0
    pays: bool = False  # whether it asks for a write of its own, in a run that may be restarted


class Source(Struct, frozen=True, gc=False):
    topic: str
    partition: int
    offset: int


class Result(Struct, gc=False):
    run_id: str
    agent_name: str
    status: str
    source: Source | None
    output: Any = None
    context: dict[str, Any] = {}
    written: int = 0  # the record's timestamp
    error: str | None = None
    tenant: str | None = None


class Verdict(Struct, gc=False):
    run_id: str
    verdict: str
    workflow_id: str = ""
    reason: str = ""


class Call(Struct, eq=False, gc=False):
    """Times are nanoseconds on the machine's monotonic clock, which all processes share."""

    pid: int
    began: int
    operation_id: str
    run_id: str
    agent: str
    key: str
    n: int
    step: str
    ended: int | None = None
    done: bool = False


class Handed(Struct, gc=False):
    """The events that a tool or a model was given, by their `n`."""

    at: int
    run_id: str
    agent: str
    key: str
    events: tuple[int, ...]
    newest: int  # the payload's own
    receipts: frozenset[int] = frozenset()  # the writes that a model was shown
    answered: int | None = None  # just before the model gave its last reply, if this was for that


class Request(Struct, gc=False):
    """A request of the workflow `limits.ask`, as it reached a provider."""

    at: int
    agent: str
    key: str
    n: int
    limited: bool  # or else it went to the fallback's provider
    refused: bool = False  # with a 429


class Freeze(Struct):
    pid: int
    frozen: int  # just before the signal that stopped it
    thawed: int | None = None  # just before the one that let it go on


class Process(Struct):
    """One of a node's descendants that has loaded the project."""

    kind: str  # service (the worker), apart_process or tool_process
    parent: int
    place: int  # its node's, in the fleet
    node: str
    exited: bool = False  # in good order
    killed: bool = False  # with its node, by the harness
    reported_lost: bool = False  # by its node


class Strike(Struct):
    """A poison is about to do its harm."""

    pid: int
    at: int
    agent: str
    key: str
    n: int


class Outage(Struct):
    """A fault that may cost a node its lease. A gentle one leaves it time to record a loss."""

    place: int | None  # None is every node
    began: int
    ended: int = NEVER
    gentle: bool = False


class Quarantine(Struct):
    run_id: str
    agent: str
    key: str
    n: int
    fate: str | None
    reason: str
    stack: str


@dataclass
class Records:
    events: dict[Source, Event] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    verdicts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by run id
    dead_letters: list[bytes] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    processes: dict[int, Process] = field(default_factory=dict)
    strikes: list[Strike] = field(default_factory=list)
    handed: list[Handed] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    together: Together = field(default_factory=Together)
    # These come from the harness.
    listed: dict[str, int] = field(default_factory=dict)  # when a run was first seen to be queued
    approvals: list[tuple[str, int, bool]] = field(default_factory=list)  # key, n, and the answer
    attended: set[str] = field(default_factory=set)  # the runs that waited for the operator
    recoveries: list[int] = field(default_factory=list)  # when each `keylane recover` began
    outages: list[Outage] = field(default_factory=list)
    quarantines: list[Quarantine] = field(default_factory=list)
    vouched_for: set[str] = field(default_factory=set)  # open poison runs whose write had happened
    freezes: list[Freeze] = field(default_factory=list)
    restores: list[int] = field(default_factory=list)  # when PostgreSQL was set back
    deleted: list[str] = field(default_factory=list)  # topics
    exits: dict[int, int] = field(default_factory=dict)  # when each process ended
    node_exits: list[str] = field(default_factory=list)  # that nobody had asked for
    crashes: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)  # what the operator's lists still show

    @contextmanager
    def outage(self, place, *, gentle=False):
        self.outages.append(outage := Outage(place, time.monotonic_ns(), gentle=gentle))
        try:
            yield
        finally:
            outage.ended = time.monotonic_ns()


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def name_of(item):
    """Of an event, or of the event that a call, a strike or a quarantine was for."""
    return item.agent, item.key, item.n


def read_calls(lines):
    calls = {}
    for line in lines:
        what, pid, began, operation_id, run_id, agent, key, n, step, ended = line.split()
        if what == "begin":
            agent = ORIGINALS.get(agent, agent)  # its keys and its slots are those of both names
            call = Call(int(pid), int(began), operation_id, run_id, agent, key, int(n), step)
            calls[pid, began, operation_id] = call
        else:
            call = calls[pid, began, operation_id]
            call.ended, call.done = int(ended), what == "done"
    return list(calls.values())


class Topics:
    """Reads the committed records of the source topics and the public ones into `records`."""

    def __init__(self, bootstrap, environment, sources, records):
        self._records = records
        self._agents = {topic: agent for agent, topic in sources.items()}
        self._handlers = dict.fromkeys(self._agents, self._event) | {
            f"keylane.{environment}.results": self._result,
            f"keylane.{environment}.verdicts": self._verdict,
            f"keylane.{environment}.dead-letters": self._letter,
        }
        self._consumer = Consumer(
            {
                "bootstrap.servers": bootstrap,
                "group.id": f"checker-{secrets.token_hex(5)}",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": 200,
                "fetch.queue.backoff.ms": 10,
                "log_level": 0,
            }
        )
        found = self._consumer.list_topics(timeout=60).topics
        self._reached = {(t, n): 0 for t in self._handlers for n in found[t].partitions}
        self._consumer.assign([TopicPartition(*p, OFFSET_BEGINNING) for p in self._reached])

    def close(self):
        self._consumer.close()

    def read(self):
        """Take in what has arrived. Says whether there was any, but for ticks, which never end."""
        news = False
        for message in self._consumer.consume(50_000, 0.2):
            if not (error := message.error()):
                agent = self._handlers[message.topic()](message)
                news = news or agent not in TICKING
            elif error.code() == KafkaError._PARTITION_EOF:
                self._reached[message.topic(), message.partition()] = message.offset()
        return news

    def read_to_end(self):
        ends = {
            partition: self._consumer.get_watermark_offsets(TopicPartition(*partition), 30)[1]
            for partition in self._reached
        }
        deadline = time.monotonic() + 60
        while any(self._reached[partition] < end for partition, end in ends.items()):
            assert time.monotonic() < deadline, f"read to {self._reached}, of {ends}"
            self.read()

    def _event(self, message):
        if self._agents[message.topic()] in (*TOGETHER, SIGNALS):
            at = place(message.topic(), message.partition(), message.offset())
            self._records.together.events[at] = msgspec.json.decode(message.value(), type=Sent)
            return
        event = msgspec.json.decode(message.value(), type=Event)
        event.agent = self._agents[message.topic()]
        self._records.events[Source(message.topic(), message.partition(), message.offset())] = event

    def _result(self, message):
        result = msgspec.json.decode(message.value(), type=Result)
        result.written = message.timestamp()[1]
        if (agent := ORIGINALS.get(result.agent_name, result.agent_name)) in TOGETHER:
            self._records.together.runs.append(msgspec.json.decode(message.value(), type=Run))
        else:
            self._records.results.append(result)
        return agent

    def _verdict(self, message):
        record = msgspec.json.decode(message.value(), type=Verdict)
        if (agent := ORIGINALS.get(record.workflow_id, record.workflow_id)) in TOGETHER:
            self._records.together.verdicts[record.run_id] = record.verdict
        elif agent == "keylane.schedules":
            self._records.together.alarms[record.run_id] = record
        else:
            self._records.verdicts[record.run_id].append(record.verdict)
        return agent

    def _letter(self, message):
        reason = dict(message.headers())["keylane-reason"]
        if reason.startswith(b"no run took the signal") or b"may have taken the signal" in reason:
            letter = msgspec.json.decode(message.value(), type=Letter)
            letter.in_doubt = b"may have taken" in reason
            self._records.together.letters.append(letter)
        else:
            self._records.dead_letters.append(message.value())
