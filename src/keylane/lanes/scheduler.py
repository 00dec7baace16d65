"""The scheduler: applies the lane rules to `commands`, and writes down what they decide."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import msgspec
from confluent_kafka import Message

from keylane import metrics
from keylane.clock import to_datetime
from keylane.lanes import rules, signals
from keylane.lanes.receipt_sender import ReceiptSender
from keylane.messages.commands import Command, Event, Expire, Finish, Signal, Submit, Tick
from keylane.messages.depth import make_room
from keylane.messages.dispatch import Duplicate, receipt_header
from keylane.messages.receipts import Status, receipt_key
from keylane.messages.results import Ending, Result, result_headers
from keylane.messages.traces import Span, Trace
from keylane.service import Service
from keylane.settings import Settings
from keylane.streams.handler import Output, Table
from keylane.streams.loop import Loop
from keylane.streams.stage import Stage

# Is told of each sampled run whose result has been committed: that result, and the run's outcome.
Export = Callable[[Trace, bytes, str, Sequence[Span]], None]


class _ResultSummary(msgspec.Struct, gc=False):
    """What the metrics need of a result. The rest is passed on undecoded."""

    agent_name: str
    status: Ending


_decode_command = msgspec.json.Decoder(Command).decode
_decode_summary = msgspec.json.Decoder(_ResultSummary).decode
_encode = msgspec.json.Encoder().encode


def scheduler_service(settings: Settings, export: Export | None = None) -> Service:
    make_room()  # to pass on a deeply nested result
    commands, lanes = settings.topic("commands"), settings.topic("lanes")
    handler, results = Scheduler(settings, export), settings.topic("results")
    stage = Stage(settings, commands, lanes, rules.Row, handler, in_order=results)
    loop = Loop(settings, "scheduler", stage)
    loop.before_commit = ReceiptSender(settings)
    return loop


class Scheduler:
    def __init__(self, settings: Settings, export: Export | None = None) -> None:
        self._export = export
        self._commands = settings.topic("commands")
        self._events, self._letters = settings.topic("events"), settings.topic("dead-letters")
        self._topics = [settings.topic(name) for name in ("dispatch", "results", "health")]

    def handle(
        self, messages: Sequence[Message], table: Table[rules.Row], out: Output, now: int
    ) -> None:
        batch = _Commands(self._topics, table, out, now)
        for message in messages:
            try:
                command = _decode_command(message.value() or b"")
                if isinstance(command, Finish):
                    summary = _decode_summary(command.result)
            except (ValueError, RecursionError) as error:
                out.dead_letter(message, f"not a command: {error}")
                continue
            if isinstance(command, Submit):
                batch.submit(command)
            elif isinstance(command, Finish):
                batch.finish(command, summary, message.timestamp()[1] * 1000)
            elif isinstance(command, Signal):
                batch.signal(command)
            elif isinstance(command, Expire):
                self._expire(command, table, out, now)
            else:
                batch.tick(command)
        out.after_commit(batch.count)
        if self._export:
            out.after_commit(partial(batch.export, self._export))

    def _expire(self, command: Expire, table: Table[rules.Row], out: Output, now: int) -> None:
        if signals.is_first_expiry(table, command, now):
            event, headers = command.signal.event, signals.letter_headers(command, self._events)
            out.send(self._letters, event.lane.encode(), bytes(command.signal.value), headers)
            out.after_commit(metrics.DEAD_LETTERS.labels("scheduler").inc)
            out.after_commit(metrics.EXPIRED_SIGNALS.labels(event.agent).inc)

    def wake(self, keys: Sequence[str], table: Table[rules.Row], out: Output, now: int) -> None:
        for key in keys:
            if tick := rules.wake(table, key, now):
                out.send(self._commands, key.encode(), _encode(tick))


class _Commands:
    """Applies one batch of commands."""

    def __init__(self, topics: list[str], table: Table[rules.Row], out: Output, now: int) -> None:
        self._dispatch, self._results, self._health = topics
        self._table = table
        self._send = out.send
        self._send_in_order = out.send_in_order
        self._now = now
        self._moment = to_datetime(now)
        self._ended: Counter[tuple[str, str]] = Counter()
        self._duplicates: Counter[str] = Counter()
        self._traced: list[tuple[Trace, bytes, str, Sequence[Span]]] = []

    def submit(self, command: Submit) -> None:
        event = command.event
        lane = event.lane.encode()
        decision = rules.submit(self._table, command, self._now)
        if isinstance(decision, Duplicate):
            self._duplicates[event.agent] += 1
            if command.announced and decision.of != event.run_id:
                self._send(self._dispatch, lane, _encode(decision))
            return
        self._send(self._dispatch, lane, _encode(decision.admit))
        self._send(self._health, *self._receipt(event, "queued", self._now, decision.behind))
        if decision.append:
            self._send(self._dispatch, lane, _encode(decision.append))
        if decision.dismissal:
            self._dismiss(lane, decision.dismissal)
        for record in decision.then:
            self._send(self._dispatch, lane, _encode(record))

    def signal(self, command: Signal) -> None:
        decision = signals.pass_on(self._table, command, self._now)
        if isinstance(decision, Duplicate):
            self._duplicates[command.event.agent] += 1
            if not command.announced or decision.of == decision.run_id:
                return
        self._send(self._dispatch, command.event.lane.encode(), _encode(decision))

    def finish(self, command: Finish, summary: _ResultSummary, at: int) -> None:
        ending = rules.finish(self._table, command, at)
        if ending is None:
            return
        outcome = "restarted" if command.restarted else summary.status
        self._publish(command, bytes(command.result), outcome, command.spans)
        self._ended[summary.agent_name, outcome] += 1
        if ending.release:
            self._send(self._dispatch, command.lane.encode(), _encode(ending.release))

    def tick(self, command: Tick) -> None:
        if release := rules.tick(self._table, command):
            self._send(self._dispatch, command.lane.encode(), _encode(release))

    def count(self) -> None:
        for (agent, outcome), runs in self._ended.items():
            metrics.RUNS.labels(agent, outcome).inc(runs)
        for agent, events in self._duplicates.items():
            metrics.EVENTS.labels(agent, "duplicate").inc(events)

    def export(self, export: Export) -> None:
        for run in self._traced:
            export(*run)

    def _dismiss(self, lane: bytes, dismissal: rules.Dismissal) -> None:
        event, dismiss = dismissal.event, dismissal.dismiss
        result = Result(
            run_id=event.run_id,
            agent_name=event.agent,
            key=event.result_key(),
            tenant=event.tenant,
            status="cancelled",
            ended_at=to_datetime(dismiss.at),
            context=event.context() | dismiss.context,
            source=event.source,
        )
        into = dismiss.context.get("collected_into")
        receipt = receipt_header(*self._receipt(event, "cancelled", dismiss.at, continued_in=into))
        self._send(self._dispatch, lane, _encode(dismiss), [receipt])
        self._publish(event, _encode(result), dismissal.outcome)
        self._ended[event.agent, dismissal.outcome] += 1

    def _publish(
        self, run: Event | Finish, result: bytes, outcome: str, spans: Sequence[Span] = ()
    ) -> None:
        types = run.types if isinstance(run, Finish) else None
        headers = result_headers(run.run_id, run.source_key, run.trace, run.key_schema, types)
        # Not by its key: a lane's results would overtake each other on the way to a user's topic.
        self._send_in_order(self._results, run.run_id.encode(), result, headers)
        if run.trace and run.trace.sampled:
            self._traced.append((run.trace, result, outcome, spans))

    def _receipt(
        self,
        event: Event,
        status: Literal["queued", "cancelled"],
        at: int,
        behind: str | None = None,
        continued_in: str | None = None,
    ) -> tuple[bytes, bytes]:
        receipt = Status(
            v=1,
            workflow_id=event.agent,
            run_id=event.run_id,
            at=self._moment if at == self._now else to_datetime(at),
            status=status,
            behind=behind,
            continued_in=continued_in,
        )
        return receipt_key(event.agent, event.run_id), _encode(receipt)
