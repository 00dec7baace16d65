"""The fast path for the commonest run: a tool agent's first call, which returns soon and simply.

It stores what the engine would, with the same builders, but has no record, replay or task, which
are most of a quick run's cost. It decides nothing: at anything else (an exception, a slow call, a
large result, a lost lease) the run is promoted to the engine, with its call still in flight.
"""

import asyncio
import dataclasses
from collections import deque
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import BaseModel

from keylane.agents.context import Context
from keylane.agents.payloads import keywords_for, with_input
from keylane.calls.call import Call, Order
from keylane.clock import SECOND
from keylane.engine.execution import Execution
from keylane.engine.lifecycle import durations
from keylane.engine.step import Begun, Step
from keylane.errors import StepFailed
from keylane.ids import new_seed
from keylane.journal import builders
from keylane.journal import entries as e
from keylane.journal.changes import Change, End
from keylane.journal.exact import is_plain
from keylane.journal.logs import RunLog, Speaker
from keylane.journal.receipts import note_progress
from keylane.journal.record import Record
from keylane.journal.value_types import types_of
from keylane.journal.values import MAX_INLINE_BYTES, arguments_digest, decode, encode
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.project import spec
from keylane.project.builtin.triggers import CALL_IS_OVER
from keylane.project.model import Agent
from keylane.project.tools import Declaration
from keylane.tracing import current as tracing
from keylane.worker.executions import Executions
from keylane.worker.host import WorkerHost

# The fields that may be set. Any other sends the run to the engine, so a new one is never skipped.
# Add a field here only if it cannot matter to a tool agent's first call that returns.
SUPPORTED_FIELDS: dict[type, str] = {
    Agent: "spec tool notify",
    spec.AgentSpec: "version name renamed_from description type tool_name max_concurrent_runs "
    "concurrency retry_options health cancel_timeout on_deploy subject "
    "rate_limit priority tenant "  # the claim applies these
    "approval "  # an approval's rules are in `Agent`
    "model fallback_model system_prompt tools temperature max_iterations output_schema session "
    "discoverable_tools mcp_servers reasoning_effort reasoning_budget max_tokens max_cost "
    "context_compression browser",  # from `_defaults.yaml`, for LLM agents
    spec.Concurrency: "key on_conflict debounce max_wait max_events",
    spec.Tenant: "key max_concurrent_runs rate_limit",
    spec.RetryOptions: "attempts initial_delay max_delay attempt_timeout rerun_middleware",
    spec.Health: "stuck_after",
    Declaration: "read_only idempotent reconcile settle",
    Event: "run_id agent lane at key source source_key connector_id original trace whole_key "
    "parent "
    "key_schema rewind written_at decimals_but tenant priority sent_by",
}
_other_fields = attrgetter(*set(Event.__struct_fields__) - set(SUPPORTED_FIELDS[Event].split()))
_encode = msgspec.json.Encoder().encode


def supports(agent: Agent) -> bool:
    if not agent.tool or agent.tool.parameters.may_take_secrets or agent.spec.collects:
        return False
    return _supported(agent) and _supported(agent.tool.declaration)


def _supported(part: Any) -> bool:
    if isinstance(part, BaseModel):
        used = [*part.model_dump(exclude_defaults=True)]
    else:
        used = [field.name for field in dataclasses.fields(part) if getattr(part, field.name)]
    sections = (value for value in vars(part).values() if type(value) in SUPPORTED_FIELDS)
    listed = SUPPORTED_FIELDS[type(part)].split()
    return all(name in listed for name in used) and all(map(_supported, sections))


class FastRun:
    claim = 0  # the number of the commit that claimed it
    successor: str | None = None  # the admission of the run behind it, as stored
    call: Call | None = None
    attempt_stored = False
    promoted = False
    last: e.Checkpoint  # once it has an `ending`

    def __init__(self, host: WorkerHost, agent: Agent, admission: Admit) -> None:
        """Records the attempt. Raises `ArgumentError` if the payload does not fit the tool."""
        assert agent.tool
        self.tool, self.admission, self.run_id = agent.tool, admission, admission.event.run_id
        arguments = {"payload": decode(admission.payload)}
        request = arguments_digest(arguments)
        self.keywords = keywords_for(self.tool, arguments, admission.payload)
        if admission.event.parent:
            self.keywords = with_input(self.keywords)
        self.reported: dict[str, object] = {}  # by `progress()`
        self.log = RunLog(self.run_id, admission.event.agent, trace=admission.event.trace)
        self._host, self._seed = host, new_seed()
        self.began = at = max(host.now(), admission.at + 1)
        self.asked = asked = e.Asked(at + 1, 0, "tool", self.tool.name, request, new_seed())
        attempted = builders.attempted(at + 2, 0, self.tool, None)
        self._receipts = receipts = builders.ReceiptBuilder(agent.name, self.run_id)
        receipts.running(at, agent.spec.health)
        if attempted.state:
            receipts.effect(attempted.at, asked, attempted.state, None)
        started = e.Started(at, host.project.deployment, self._seed)
        self.checkpoint = e.Checkpoint(1, 1, host.worker, 0, True, [started, asked, attempted])
        self.attempt = Change(self.run_id, _encode(self.checkpoint), receipts.take())
        if self.tool.takes_context:
            context = Context(admission.event, {}, agent.name, admission.payload)
            context["operation_id"] = asked.operation_id
            self.keywords["context"] = context

    def ending(self) -> Change | None:
        """None unless the call has returned a small, plain value, and has done nothing else."""
        assert self.call
        value, context = self.call.value, self.keywords.get("context")
        if self.call.failed or self.reported:
            return None
        if not (value is None or type(value) in (dict, list, str, int, float, bool)):
            return None
        try:
            if context and context.changes():
                return None
            if self.admission.event.parent and not is_plain(value):  # it keeps its types
                return None
            output = Raw(encode(value, "the result"))
            typed = self.admission.event.agent in self._host.project.typed_agents
            types = types_of(value, bytes(output)) if typed else None
        except BaseException:  # users' serializers may raise anything
            return None
        result = e.NOTHING if value is None else e.Stored(output, types=types)
        return self._end(result, output) if len(output) <= MAX_INLINE_BYTES else None

    def _end(self, result: e.Stored, output: Raw) -> Change:
        asked, receipts, event = self.asked, self._receipts, self.admission.event
        at = max(self._host.now(), self.began + 3)
        verified = builders.verified(at, 0, not self.tool.declaration.read_only, "returned", result)
        finished = e.Finished(
            at + 1, 0, result, mark=builders.mark(self._seed, asked, result, None)
        )
        ended = e.Ended(at + 2, "completed", e.Stored(output, types=result.types))
        if verified.state:
            receipts.effect(at, asked, verified.state, verified.evidence)
        receipts.progress(asked, finished)
        receipts.ended(self.admission, ended, builders.result(event, ended, output, self.began))
        durations(event.agent).observe((spent := at - self.began) / SECOND)
        entries: list[e.Entry] = [verified, finished, ended]
        self.last = e.Checkpoint(1, 2, self._host.worker, spent, True, entries, self.log.take())
        end = End(self.run_id, ended.status, ended.at)
        return Change(self.run_id, _encode(self.last), receipts.take(), move=end)


class FastPath:
    def __init__(self, host: WorkerHost, engine: Executions) -> None:
        self._host = host
        self._engine = engine
        self._agents = {name: it for name, it in host.project.agents.items() if supports(it)}
        self.running: dict[str, FastRun] = {}
        self._ending: deque[tuple[asyncio.Future[None], FastRun, FastRun | None]] = deque()
        # Runs whose attempt is on its way, with the end of the run before them.
        self._ahead: dict[str, FastRun] = {}

    def take(self, admission: Admit, later: list[e.Row], claim: int, successor: str | None) -> bool:
        """Take a run whose journal has no `later` row but the attempt that its claim stored."""
        run = self._ahead.get(admission.event.run_id)
        if later and not (run and later[0] == run.checkpoint):
            return False
        if not later:
            run = None if self._engine.draining else self._prepare(admission)
        if not run:
            return False
        run.claim, run.successor = claim, successor
        self.running[run.run_id] = run
        if later:
            self._call(run, attempt_stored=True)
        else:
            stored = self._host.commit(run.attempt)
            stored.add_done_callback(lambda _: self._call(run, not stored.exception()))
        return True

    def _prepare(self, admission: e.Row) -> FastRun | None:
        assert isinstance(admission, Admit)
        if (agent := self._agents.get(admission.event.agent)) is None:
            return None
        try:
            # A run that collects may have further events in its journal, even as a `successor`.
            others = admission.collects or any(_other_fields(admission.event))
            return None if others else FastRun(self._host, agent, admission)
        except BaseException:  # a validator may raise anything. The engine then says what
            return None

    def _call(self, run: FastRun, attempt_stored: bool) -> None:
        if run.promoted:
            return
        run.attempt_stored = attempt_stored
        if attempt_stored and self._host.lease.valid:
            returned, progress = partial(self._returned, run), partial(note_progress, run.reported)
            who = Speaker(run.log, 0, run.tool.name, run.asked.at)
            writes = not run.tool.declaration.read_only
            trigger = partial(self._trigger, run.run_id)
            order = Order(run.tool.function, (), run.keywords, who, progress, writes, trigger)
            run.call = self._host.executor.start(order, returned)
        else:
            self._promote(run)

    async def _trigger(self, run_id: str, name: str, arguments: bytes) -> dict[str, Any]:
        """Its call asks for another agent, which only the engine can start."""
        if run := self.running.get(run_id):
            self._promote(run)
        while (owned := self._engine.owned.get(run_id)) and owned[0].begun:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0)  # the step's task has been made, and now begins to watch
        step = owned[0].steps.get(0) if owned else None
        if not (step and step.triggers and step.begun and step.call is step.begun.call):
            raise StepFailed(CALL_IS_OVER)
        return await step.triggers.ask(name, arguments)

    def _returned(self, run: FastRun) -> None:
        if run.promoted:
            return
        if not (ending := run.ending()):
            self._promote(run)
            return
        del self.running[run.run_id]
        if successor := self._successor_of(run):
            ending.successor = successor.attempt
            self._ahead[successor.run_id] = successor
        stored = self._host.commit(ending)
        self._ending.append((stored, run, successor))
        if tracing.tracer:
            record = Record([run.admission, run.checkpoint, run.last])
            tracing.tracer.export_once_stored(record, run.last.entries, stored)

    def _successor_of(self, run: FastRun) -> FastRun | None:
        try:
            return self._prepare(*e.decode_journal([run.successor])) if run.successor else None
        except (msgspec.DecodeError, RecursionError, AssertionError):  # its claim quarantines it
            return None

    def forget_stored(self) -> None:
        while self._ending and self._ending[0][0].done():
            stored, run, successor = self._ending.popleft()
            if successor:
                self._ahead.pop(successor.run_id, None)
            if refusal := stored.exception():
                self._engine.quarantine(run.run_id, str(refusal))

    def promote_slow_runs(self, begun_before: int) -> None:
        """Move slow calls to the engine, which sends heartbeats and handles cancels and stops."""
        for run in [run for run in self.running.values() if run.call and run.began < begun_before]:
            self._promote(run)

    def _promote(self, run: FastRun) -> None:
        del self.running[run.run_id]
        self._engine.start(self._execution(run), run.claim)

    def lose_lease(self) -> list[Step]:
        unstored = [run for stored, run, _ in self._ending if not stored.done()]
        runs = *self.running.values(), *unstored
        return [step for run in runs for step in self._execution(run).lose_lease()]

    def _execution(self, run: FastRun) -> Execution:
        """From what is stored, and the attempt that is under way."""
        run.promoted = True
        if not run.attempt_stored:
            return self._engine.create([run.admission])
        begun = Begun(run.keywords, run.call)
        execution = self._engine.create([run.admission, run.checkpoint], begun, run.log)
        execution.recorder.reporter.reported = run.reported  # which the call may still add to
        return execution
