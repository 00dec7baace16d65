"""A short cut for the commonest run: a tool agent's first call, which returns soon and simply.

It stores and reports exactly what the general path would, without building that path's machinery,
which is most of a quick run's cost. It decides nothing: at anything else (an exception, a slow
call, a large result, a lost lease) the run joins the general path, with its call still in flight.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw

from keylane.agents.context import Context
from keylane.clock import SECOND, to_datetime
from keylane.engine.calls import Call
from keylane.engine.lifecycle import durations
from keylane.engine.step import Begun
from keylane.errors import ArgumentError, StepFailed
from keylane.ids import new_seed
from keylane.journal import entries as e
from keylane.journal.changes import Change, End, Outgoing
from keylane.journal.receipts import MAX_MILESTONES, step_mark
from keylane.journal.recorder import finish_command
from keylane.journal.values import MAX_INLINE_BYTES, arguments_digest, decode, encode
from keylane.messages.dispatch import Admit
from keylane.messages.receipts import Effect, Progress, Status, receipt_key
from keylane.messages.results import Result
from keylane.project.model import Agent

if TYPE_CHECKING:
    from keylane.worker.short_cut import ShortCut

_encode = msgspec.json.Encoder().encode


def may_be_short(agent: Agent) -> bool:
    """Whether the call is the agent's only step, with no limit to watch and nothing to check."""
    if not agent.tool:
        return False
    spec, declared = agent.spec, agent.tool.declaration
    around = agent.middleware_before, agent.middleware_after, agent.hook_before, agent.hook_after
    gates = agent.approval_rules, spec.secrets, spec.timeout, declared.timeout
    return not any((*around, *gates, agent.deliverable, declared.verify))


class ShortRun:
    claim = 0  # the number of the commit that claimed it
    successor: str | None = None  # the admission of the run behind it, as stored
    call: Call | None = None
    attempt_stored = False
    left = False  # for the general path
    _progress: Callable[[str, object], None] | None = None

    def __init__(self, path: "ShortCut", agent: Agent, admission: Admit) -> None:
        assert agent.tool
        self.run_id = admission.event.run_id
        self._path = path
        self._host = path.host
        self._agent = agent
        self._tool = agent.tool
        self._admission = admission
        self._key = receipt_key(agent.name, self.run_id)
        self._reported: dict[str, object] = {}

    def begin(self) -> None:
        """Store the attempt. The call is made once that is done."""
        if attempt := self.attempt():
            stored = self._host.commit(attempt)
            stored.add_done_callback(lambda _: self.make_call(not stored.exception()))
        else:
            self._path.detour(self)

    def attempt(self) -> Change | None:
        """What must be stored before the call. None if the payload does not fit the tool."""
        host, agent, tool, admission = self._host, self._agent, self._tool, self._admission
        arguments = {"payload": decode(admission.payload)}
        self._request = arguments_digest(arguments)
        try:
            self._keywords = tool.bind(arguments)
        except ArgumentError:
            return None
        self._seed, self._operation_id = new_seed(), new_seed()
        if tool.takes_context:
            context = Context(admission.event, {}, agent.name, admission.payload)
            context["operation_id"] = self._operation_id
            self._keywords["context"] = context
        self.began = at = max(host.now(), admission.at + 1)
        declared = tool.declaration
        effect: Any = None if declared.read_only else "attempted"
        entries: list[e.Entry] = [
            e.Started(at, host.project.deployment, self._seed),
            e.Asked(at + 1, 0, "tool", tool.name, self._request, self._operation_id),
            e.Advanced(at + 2, 0, "attempted", effect, declared.safety, declared.settle),
        ]
        self.checkpoint = e.Checkpoint(1, 1, host.worker, 0, True, entries)
        self._running_since = to_datetime(at)
        running = Status(
            v=1,
            workflow_id=agent.name,
            run_id=self.run_id,
            at=self._running_since,
            status="running",
            stuck_after=agent.spec.health.stuck_after,
        )
        outgoing = [("health", self._key, _encode(running))]
        if effect:
            outgoing.append(self._effect(at + 2, effect, None))
        return Change(self.run_id, _encode(self.checkpoint), outgoing)

    def make_call(self, attempt_stored: bool) -> None:
        if self.left:
            return
        self.attempt_stored = attempt_stored
        if self.attempt_stored and self._host.lease.held:
            self.call = self._host.caller.start(
                self._tool.function, (), self._keywords, self._returned, self._note_progress
            )
        else:
            self._path.detour(self)

    def _note_progress(self, milestone: str, value: object) -> None:
        if self._progress:
            self._progress(milestone, value)
        elif milestone in self._reported or len(self._reported) < MAX_MILESTONES:
            self._reported[milestone] = value

    def _returned(self) -> None:
        if self.left:
            return
        if (output := self._simple_output()) is None:
            self._path.detour(self)
        else:
            self._path.end(self, self._ending(output))

    def _simple_output(self) -> bytes | None:
        assert self.call
        value, context = self.call.value, self._keywords.get("context")
        if self.call.failed or self._reported or (context and context.changes()):
            return None
        if not (value is None or type(value) in (dict, list, str, int, float, bool)):
            return None
        try:
            output = encode(value, "the result")
        except StepFailed:
            return None
        return output if len(output) <= MAX_INLINE_BYTES else None

    def _ending(self, output: bytes) -> Change:
        host, name, event = self._host, self._tool.name, self._admission.event
        at = max(host.now(), self.began + 3)
        ended_at, value = to_datetime(at + 2), e.Stored(Raw(output))
        effect: Any = None if self._tool.declaration.read_only else "verified"
        mark = step_mark(self._seed, name, self._request, None, output)
        entries: list[e.Entry] = [
            e.Advanced(at, 0, "verified", effect, result=value, evidence="returned"),
            e.Finished(at + 1, 0, value, mark=mark),
            e.Ended(at + 2, "completed", value),
        ]
        about: dict[str, Any] = {"v": 1, "workflow_id": event.agent, "run_id": self.run_id}
        progress = Progress(**about, at=to_datetime(at + 1), milestone=name, value=mark)
        result = Result(
            run_id=self.run_id,
            agent_name=event.agent,
            status="completed",
            output=value.json,
            started_at=self._running_since,
            ended_at=ended_at,
            context=event.context(),
            source=event.source,
        )
        outgoing = [self._effect(at, effect, "returned")] if effect else []
        outgoing += (
            ("health", self._key, _encode(progress)),
            ("health", self._key, _encode(Status(**about, at=ended_at, status="completed"))),
            finish_command(self._admission, result),
        )
        durations(event.agent).observe((at - self.began) / SECOND)
        checkpoint = _encode(e.Checkpoint(1, 2, host.worker, at - self.began, True, entries))
        return Change(self.run_id, checkpoint, outgoing, move=End(self.run_id, "completed", at + 2))

    def _effect(self, at: int, state: Any, evidence: str | None) -> Outgoing:
        receipt = Effect(
            v=1,
            workflow_id=self._agent.name,
            run_id=self.run_id,
            at=to_datetime(at),
            operation_id=self._operation_id,
            target=self._tool.name,
            state=state,
            evidence=evidence,
        )
        return "health", self._key, _encode(receipt)

    def leave(self) -> tuple[list[e.Row], Begun | None]:
        """What the general path needs: the journal so far, and the attempt that is under way."""
        self.left = True
        if not self.attempt_stored:
            return [self._admission], None
        call, self.call = self.call, None
        return [self._admission, self.checkpoint], Begun(self._keywords, call)

    def pass_progress_to(self, listener: Callable[[str, object], None]) -> None:
        for milestone, value in list(self._reported.items()):
            listener(milestone, value)
        self._progress = listener
