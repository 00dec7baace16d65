"""The steps of `run.agent` and `run.start`. A child is stored in the commit that asks for it.

Each is a call in the run's ledger, whose evidence is the child's run id. An awaited one takes
effect when the child completes.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Raw

from keylane.clock import SECOND
from keylane.engine import standing
from keylane.engine.children.links import Outcome
from keylane.engine.execution import Execution
from keylane.engine.replay import Replay
from keylane.engine.step import Abandoned, Step
from keylane.engine.waits import check_name, microseconds
from keylane.errors import StepFailed
from keylane.journal import builders, ledger
from keylane.journal import entries as e
from keylane.journal.record import Record, payload_argument
from keylane.journal.requests import Request
from keylane.journal.values import (
    Packed,
    decode,
    digest,
    encode,
    encode_unmasked,
    masked,
)
from keylane.project.renames import Names

MAX_SHOWN_BYTES = 4096  # of a payload. A larger one is only in the child's own journal

_Perform = Callable[[Execution, str, bytes, Step], Awaitable[e.Stored]]


async def agent(execution: Execution, name: str, payload: Any) -> Any:
    return await _ask(execution, e.AGENT, name, payload, _await)


async def start(execution: Execution, name: str, payload: Any, delay: float = 0) -> str:
    perform = partial(_start, microseconds(delay, "delay"))
    return str(await _ask(execution, e.START, name, payload, perform))


class _Ledger:
    """Gives a new step the id of the inherited child that it repeats, or else a new one.

    That does not depend on the seed, so it is the same after a restore that has lost the step.
    """

    def __init__(self, record: Record, names: Names) -> None:
        self._record, self._names = record, names
        self._used = {call.asked.operation_id for call in record.steps} | {*record.inherited}
        self._counts = Counter[str]()
        self._earlier = defaultdict[str, deque[str]](deque)
        calls = [call for call in record.inherited.values() if call.asked.kind in e.CHILDREN]
        for call in sorted(calls, key=lambda call: call.effect == "none"):
            asked = call.asked
            self._earlier[self._key(asked.name, asked.digest)].append(asked.operation_id or "")
        self._looked = -1, False  # how many steps there were, and whether there were doubts

    def _key(self, name: str, request: str | None) -> str:
        return f"{self._names.original(name)}/{request}"

    def _repeated(self, request: Request) -> e.StepState | None:
        ids = self._earlier.get(self._key(request.name, request.digest))
        while ids:
            call = self._record.inherited.get(ids[0])
            if call and call.standing is None:
                return call
            ids.popleft()
        return None

    def next_id(self, request: Request) -> str:
        if earlier := self._repeated(request):
            return earlier.asked.operation_id or ""
        event, key = self._record.event, self._key(request.name, request.digest)
        while True:
            self._counts[key] += 1
            id = digest(f"{event.run_id}/{event.at}/{key}/{self._counts[key]}".encode())
            if id not in self._used:
                return id

    def has_doubts(self) -> bool:
        """Whether a reused effect may have been undone. A whole fan-out shares one look."""
        record = self._record
        if self._looked[0] != len(record.steps):
            self._looked = len(record.steps), bool(ledger.in_question(record))
        return self._looked[1]


_ledgers: WeakKeyDictionary[Replay, _Ledger] = WeakKeyDictionary()


def _ledger_of(execution: Execution) -> _Ledger:
    if execution.replay not in _ledgers:
        _ledgers[execution.replay] = _Ledger(execution.record, execution.host.names)
    return _ledgers[execution.replay]


async def _ask(execution: Execution, kind: str, name: str, payload: Any, perform: _Perform) -> Any:
    check_name(name, "an agent's name")
    name, sent = str.__str__(name), _json(payload, name)
    replay, names = execution.replay, execution.host.names
    arguments = payload_argument(sent) if kind == e.AGENT else b'{"start":%b}' % sent
    request = Request(name, Packed(arguments))

    if not (stored := replay.upcoming()):
        request.operation_id = _ledger_of(execution).next_id(request)
    elif names.original(stored.asked.name) == names.original(name):
        request.name = stored.asked.name  # the agent was renamed
    return await replay.ask(
        kind, request.name, partial(perform, execution, name, sent), request, reports=True
    )


def _json(payload: Any, name: str) -> bytes:
    return encode_unmasked({} if payload is None else payload, f"the payload for {name}")


async def _link(
    execution: Execution, name: str, sent: bytes, step: Step, *, awaited: bool, due: int = 0
) -> str:
    """It does not await after the write, so that the step's entries share its commit.

    Like any write, it first has an operator say whether the effects that are in question stand.
    """
    state, record = step.state, execution.record
    if record.inherited_at and record.inherited and _ledger_of(execution).has_doubts():
        await asyncio.sleep(standing.RECHECK_SECONDS)  # for the children that it only reuses
        await standing.review(step, Request(name, Packed(sent)), True, *e.CHILDREN)
    await step.boundary()
    is_new = not (state.attempts or record.restores)
    id = state.asked.operation_id or ""
    run_id = await execution.children.ask(
        step, id, name, sent, awaited=awaited, due=due, is_new=is_new
    )
    shown = {"bytes": len(sent)}
    if len(sent) <= MAX_SHOWN_BYTES:
        shown = {"payload": masked(decode(sent), step.values.secrets)}
    request = e.Stored(Raw(encode(shown, "the payload")))
    step.recorder.advance(state, "attempted", safety="idempotent", request=request, evidence=run_id)
    return run_id


def _took_effect(step: Step, run_id: str, result: e.Stored) -> None:
    recorder = step.recorder
    recorder.add(builders.verified(recorder.stamp(), step.state.asked.step, True, run_id, result))


async def _start(delay: int, execution: Execution, name: str, sent: bytes, step: Step) -> e.Stored:
    if step.state.phase != "verified":  # or it is stored, by this run or by an earlier one
        due = step.state.asked.at + delay if delay else 0
        run_id = await _link(execution, name, sent, step, awaited=False, due=due)
        _took_effect(step, run_id, e.Stored(Raw(encode(run_id, "its id"))))
        await execution.save()
    return step.state.result


async def _await(execution: Execution, name: str, sent: bytes, step: Step) -> e.Stored:
    state, recorder = step.state, step.recorder
    if state.phase == "verified":
        return state.result
    if not state.wait:
        run_id = await _link(execution, name, sent, step, awaited=True)
        recorder.open_wait(state, recorder.unique("child"), "child", name, None, child=run_id)
    outcome = await _outcome(execution, step)
    execution.children.leave(state.asked.operation_id or "")
    if step.abandoned and not (outcome and outcome.status == "completed"):
        raise Abandoned
    assert outcome and state.wait
    recorder.close_wait(state.wait, e.CHILD_ENDED)
    if outcome.status == "refused":
        raise StepFailed(outcome.error)
    if outcome.status != "completed":
        how = "failed" if outcome.status == "failed" else "did not complete"
        raise StepFailed(f"the child run of {name} {how}: {outcome.error}")
    _took_effect(step, outcome.run_id or "", outcome.output)
    return outcome.output


async def _outcome(execution: Execution, step: Step) -> Outcome | None:
    """Wait for the child to end. None if a cancelled run has waited for as long as it may."""
    children, id, deadline = execution.children, step.state.asked.operation_id or "", None
    with children.watching(id, step):
        while True:
            if step.abandoned and not (deadline := _cancel(execution, step)):
                raise Abandoned
            seen, state_before = execution.notifications, (step.abandoned, execution.cancelled)
            outcome = await children.look(id, may_retry=not step.abandoned)
            if outcome or (deadline and deadline <= step.host.now()):
                return outcome
            if state_before == (step.abandoned, execution.cancelled):
                await step.await_notification(seen, deadline, even_if_abandoned=True, quiet=True)


def _cancel(execution: Execution, step: Step) -> int | None:
    """For a step that nobody wants any more. Returns until when to wait for the child's end.

    A cancelled workflow's handlers must know of a child that completed all the same.
    """
    state, record = step.state, execution.record
    if execution.cancelled:  # the run's end cancels its children
        return None
    stopping = bool(record.cancelling and record.cancelling.stage == "stopping")
    if not stopping or state.phase != "again":
        execution.children.drop(state.asked.operation_id or "", awaited=stopping)
    if not stopping:
        return None
    if state.phase != "again":
        step.recorder.advance(state, "again", evidence=state.evidence)
    assert record.cancelling
    return record.cancelling.at + int(execution.agent.spec.cancel_timeout * SECOND)
