"""A run's time on one worker: from its claim until it ends, is suspended or is handed over.

An execution is in one state, which only the events in `TRANSITIONS` change:

    leave   the worker is stopping, or an operator asks for a recovery. Calls in flight go on,
            but nothing new starts here
    linger  all that is left is a cut-off call. The run keeps its key, and gives up its slot
    cancel  the run is cancelled, and has no handlers to run (see `cancelling`) or no time left for
            them. It only settles the calls that it has made
    settle  no step needs this worker any more, or the lease is lost

A run may be cancelled while it leaves or lingers, so each of those states has a cancelling twin.
An event that a state's row lacks changes nothing. A large run may *rest* once it has settled, and
is running again if its worker claims it again: see `worker/resting.py`.

A restart is a cancel that waits until no write is unsettled. Only the run's end records it, so
after a crash any worker can go on from the record.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from msgspec import structs

from keylane.calls.call import Call
from keylane.clock import SECOND
from keylane.engine import cancelling
from keylane.engine.children.links import Children
from keylane.engine.host import Host
from keylane.engine.large.decisions import FEW_STEPS, Decisions
from keylane.engine.large.open_steps import OpenSteps
from keylane.engine.replay import Replay
from keylane.engine.restarts import rules as restarts
from keylane.engine.step import Abandoned, Begun, CutOff, Perform, Step
from keylane.engine.values import Values
from keylane.engine.waits import Sleeps
from keylane.errors import AbortTool, Rejected, StepFailed, StopProcessing, WaitTimeout
from keylane.journal import entries as e
from keylane.journal.changes import End, Move
from keylane.journal.failures import describe
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.project.model import Agent
from keylane.tracing import current as tracing

State = Literal[
    "running",
    "leaving",
    "lingering",
    "settled",
    "cancelling",
    "cancelling_leaving",
    "cancelling_lingering",
    "cancelled",
]
Event = Literal["leave", "linger", "cancel", "settle"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    "running": {
        "leave": "leaving",
        "linger": "lingering",
        "cancel": "cancelling",
        "settle": "settled",
    },
    "leaving": {"linger": "lingering", "cancel": "cancelling_leaving", "settle": "settled"},
    "lingering": {"cancel": "cancelling_lingering", "settle": "settled"},
    "settled": {},
    "cancelling": {
        "leave": "cancelling_leaving",
        "linger": "cancelling_lingering",
        "settle": "cancelled",
    },
    "cancelling_leaving": {"linger": "cancelling_lingering", "settle": "cancelled"},
    "cancelling_lingering": {"settle": "cancelled"},
    "cancelled": {},
}
_CANCELLED = frozenset(state for state in TRANSITIONS if state.startswith("cancel"))

AgentCode = Callable[["Execution"], Coroutine[Any, Any, Any]]
_FAILURES: dict[type[Exception], e.Failure] = {
    Rejected: "rejected",
    WaitTimeout: "expired",
    Abandoned: "abandoned",
}
MIN_RESTING_STEPS = 64  # a smaller run is replayed in about the time that its claim takes


class Bookmark(NamedTuple):
    """How far a run's journal has been read: to the row of this number, and so many rows more."""

    number: int
    rows: int
    version: int  # of the last checkpoint among them


class Execution:
    bookmark: Bookmark | None = None  # from a worker that would let it rest
    resting = False  # its code and its parked steps outlast its suspension, and stand still
    _deferred: dict[Step, None]  # woken meanwhile
    _decisions: Decisions | None = None
    notifications = 0  # how many decisions and requests it has been told of
    _before_claim = 0  # so many of those came before it last rested
    replay: Replay  # once it is driven
    _code: AgentCode
    cancel_asked = False  # and its workflow is to handle that
    out_of_time = False  # for those handlers
    restarted_by: str | None = None  # once it is certain to make way for that run
    _in_line_as_pausable = False  # as a step has told a rate limit
    _holding_back = False  # new steps, while a restart waits for a write
    _timer: asyncio.TimerHandle | None = None
    _state: State = "running"
    _advance_scheduled = False
    _yielding = False
    _saved: asyncio.Future[None] | None = None
    _driven: asyncio.Future[None] | None = None

    def __init__(
        self, host: Host, agent: Agent, recorder: Recorder, begun: Begun | None = None
    ) -> None:
        self.host = host
        self.agent = agent
        self.recorder = recorder
        self.record = recorder.record
        self._interruption = self.record.interruption
        self.begun = begun  # until its first step takes that over
        self.values = Values(self.record.event.run_id, host.artifacts, recorder.log.secrets)
        self.values.typed = agent.name in host.project.typed_agents
        self.loop = asyncio.get_running_loop()
        self.steps = OpenSteps()
        self._unchecked: list[int] = []  # steps that the code may have dropped
        self._woken = self.record.suspended is not None
        # Finished steps that wrote: those not yet in a commit, and those in each recent one.
        self._wrote: tuple[Step, ...] = ()
        self._writes: list[tuple[asyncio.Future[None], tuple[Step, ...]]] = []
        self._since = host.now()

    def _on(self, event: Event) -> bool:
        """Says whether the state changed."""
        before = self._state
        self._state = TRANSITIONS[before].get(event, before)
        return self._state != before

    @property
    def may_start(self) -> bool:
        return self._state in ("running", "cancelling")

    @property
    def lingering(self) -> bool:
        return self._state.endswith("lingering")

    @property
    def cancelled(self) -> bool:
        return self._state in _CANCELLED

    @property
    def settled(self) -> bool:
        return not TRANSITIONS[self._state]

    @property
    def has_saved(self) -> bool:
        """Until then, a failed check can still discard what this execution has added."""
        return self._saved is not None

    def leave(self) -> None:
        self._on("leave")
        for step in self.steps.values():
            if step.call and step.call.began_at is None:
                step.wake()

    def leave_when_cleared(self) -> None:
        """For a run that goes on apart, while others wait for its process."""
        self._yielding = True

    def notify(self, count: int, request: str | None) -> None:
        """Something was decided for the run, or an operator asks to `recover` or `cancel` it.

        `force` is a cancel that skips its handlers. `restart` is for a newer event.
        """
        if request == "cancel" and self.record.cancelling:
            request = None
        # It may yet have to store its output.
        self.values.cancelled |= request in ("cancel", "force")
        if count <= self.mail or self.settled:
            return  # a run that is about to be suspended is woken by what it has not seen
        self.notifications = self._before_claim + count
        if request == "cancel" and self.may_handle_cancel:
            self.cancel_asked = True
            if self._driven:
                self._advance_soon()
        elif request in ("cancel", "force") and self._on("cancel") and self.steps:
            self._halt()
        elif request and request.startswith("restart"):
            self._interruption = restarts.requested(request)
            if self._driven:
                self._advance_soon()
        recovering = request == "recover" and self._on("leave")
        for step in self.steps.values() if request else self.steps.attentive():
            if recovering:
                step.interrupt("an operator asked for a recovery")
            step.wake()
        self._look_for_news()

    @property
    def mail(self) -> int:
        """The notifications since the claim."""
        return self.notifications - self._before_claim

    def _look_for_news(self) -> None:
        """On behalf of the steps that sleep through a notification."""
        if self._decisions:
            self._decisions.notified()
        if "children" in vars(self):
            self.children.notified()

    def decisions(self) -> Decisions | None:
        """If it has too many open steps for each to read its own."""
        if not self._decisions and len(self.steps) > FEW_STEPS:
            self._decisions = Decisions(self.host, self.record.event.run_id, self._looked)
        return self._decisions

    def _looked(self, fault: BaseException | None) -> None:
        if fault:
            self._settle(fault)
        elif not self.steps.busy:  # or they will see to it
            self.review()

    def _looking(self) -> bool:
        return bool(self._decisions and self._decisions.looking)

    def note_mode(self, step: Step) -> None:
        self.steps.sort(step)

    def defers(self, step: Step) -> bool:
        """Whether a step that is being woken has to wait until the run is."""
        if self.resting:
            self._deferred[step] = None
        # A timer can fire just before the suspension is stored, which must still have its time.
        return self.resting or (self.settled and step.mode == "parked")

    @property
    def may_handle_cancel(self) -> bool:
        ended = self._driven and self.replay.over
        return self.agent.has_workflow and cancelling.may_have_handlers(self.record) and not ended

    def _restart(self) -> restarts.Answer:
        if not self._interruption or self.cancelled or self.cancel_asked:
            return "never"
        return restarts.answer(self.record, self._interruption, self.agent)

    def holds_back(self, state: e.StepState) -> bool:
        """Whether a restart keeps this step from a new action. Only settling a write goes on."""
        if not self._interruption or restarts.is_unsettled(state) or self._restart() == "never":
            return False
        self._holding_back = True
        return True

    def makes_way(self) -> bool:
        """Carry out a restart, if one is due. Says whether it has."""
        if not self._interruption or self._restart() != "now" or not self._on("cancel"):
            return False
        self.restarted_by, self.values.cancelled = self._interruption.by, True
        if self._driven:
            self._halt()
        return True

    def only_busy_with(self, *kinds: str) -> bool:
        """Whether the code has gone as far as it can without its steps of these kinds."""
        busy = (step.state.asked.kind for step in self.steps.busy.values())
        return not (self._advance_scheduled or self._looking()) and set(busy) <= {*kinds}

    def note_pausable_wait(self) -> None:
        """A step waits where a pause holds it, which must end once the run has made a call."""
        self._in_line_as_pausable = True

    def review(self) -> None:
        """Give up the slot, and if possible the worker, as soon as no step needs them."""
        if self._advance_scheduled or self.settled:
            return
        self.makes_way()
        if self._holding_back and self._restart() != "later":
            self._holding_back = False
            for step in self.steps.values():
                step.wake()
            self._advance_soon()
            return
        if self._in_line_as_pausable and not self.record.pausable:
            self._in_line_as_pausable = False
            for step in self.steps.values():  # those in line ask again, and so take that back
                step.wake()
        if self.steps.busy or self._looking():
            self.save()
        elif self.steps.lingering:
            self.save(Move(self.record.event.run_id, "lingering") if self._on("linger") else None)
        else:
            if self._state == "running" and self._may_rest():
                self.resting, self._deferred = True, {}
            self._settle()

    def let_rest(self, rows: int) -> None:
        """Its worker has read so many rows of its journal, and would keep it in memory."""
        self.bookmark = Bookmark(0, rows, self.record.version)

    def _may_rest(self) -> bool:
        """Only if it does nothing but wait, and has been woken before, so is likely to be again."""
        record, replay = self.record, self.replay
        if not (self.bookmark and self._woken and len(record.steps) >= MIN_RESTING_STEPS):
            return False
        ending = replay.over or replay.halted or record.timed_out or record.replanning
        asked = self.cancel_asked or self._interruption or self.values.cancelled
        held = replay.wanted or replay.withdrawing or record.suspect_until
        return bool(self.steps) and not (ending or asked or held)

    def claimed_again(self, bookmark: Bookmark) -> None:
        """It has rested, and its record is up to date. Its steps stand still until it is driven."""
        self.bookmark, self._since = bookmark, self.host.now()
        self._state, self._saved, self._driven = "running", None, None
        self.notifications = self._before_claim = self.notifications + 1

    def stop_resting(self) -> None:
        """Leave it as any suspended run is left."""
        if self.resting:
            self.resting, self._deferred = False, {}
            self._stop_steps()
            self.replay.close()
            self.forget_steps()

    def lose_lease(self) -> list[Step]:
        """Another worker has the run. Returns the steps whose calls' results may still matter."""
        self._on("settle")
        unstored = [step for saved, steps in self._writes if not saved.done() for step in steps]
        if self.begun:
            unstored.append(Step(self, self.record.steps[0], False, self.begun))
        steps = [*unstored, *self._wrote, *self.steps.values()]
        for step in steps:
            step.drop_call()
        self.stop_resting()
        return steps

    def drop_calls(self) -> list[Call]:
        """For a run that cannot go on. Returns the writes that still do."""
        steps = list(self.steps.values())
        if self.begun:
            steps.append(Step(self, self.record.steps[0], False, self.begun))
        for step in steps:
            step.drop_call()
        return [step.write for step in steps if step.write and not step.write.ended]

    def _settle(self, fault: BaseException | None = None) -> None:
        assert self._driven
        if self._on("settle") and not self._driven.done():
            if fault:
                self._driven.set_exception(fault)
            else:
                self._driven.set_result(None)

    def spent(self) -> int:
        return self.record.spent + self.host.now() - self._since

    def time_left(self) -> float | None:
        if stage := self.record.cancelling:
            return (stage.deadline - self.host.now()) / SECOND if stage.deadline else None
        timeout = self.agent.spec.timeout
        return None if timeout is None else timeout - self.spent() / SECOND

    def limit_store_waits(self) -> None:
        """A moment past the timeout, so that the run knows of that first."""
        left = self.time_left()
        self.values.deadline = math.inf if left is None else self.loop.time() + left + 0.01

    def _watch_time(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (left := self.time_left()) is not None:
            self._timer = self.loop.call_later(max(left, 0), self._time_out)
        self.limit_store_waits()

    def save(self, move: Move | End | None = None) -> asyncio.Future[None]:
        """Store everything so far."""
        if type(move) is End:
            for step in self.steps.values():
                assert not step.write or step.write.done, "a write keeps the key"
        if move or self.recorder.pending or not self._saved:
            entries = self.recorder.entries
            self._saved = self.host.commit(self.recorder.take(self.spent(), move))
            if tracing.tracer:
                tracing.tracer.export_once_stored(self.record, entries, self._saved)
            if self._wrote:
                self._writes = [each for each in self._writes if not each[0].done()]
                self._writes.append((self._saved, self._wrote))
                self._wrote = ()
        return self._saved

    def sleep(self, seconds: float) -> asyncio.Future[Any]:
        return self._sleeps.ask(self.replay, seconds)

    @cached_property
    def children(self) -> Children:
        return Children(self)

    @cached_property
    def _sleeps(self) -> Sleeps:
        return Sleeps(self.steps, self._looking)

    async def drive(self, code: AgentCode) -> None:
        """Return when no step needs this worker: they are all finished, or all parked."""
        assert self._driven is None, "an execution is driven once for each claim"
        self._driven = self.loop.create_future()
        if self.resting:
            self._go_on()
        else:
            self._begin(code)
        self.cancel_asked |= bool(self.record.cancel)
        self._watch_time()
        self._advance_soon()
        try:
            await self._driven
        finally:
            self._on("settle")
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self.resting = self.resting and self._may_rest()  # its time may have run out since
            if not self.resting:
                self._stop_steps()

    def _stop_steps(self) -> None:
        if self._decisions:
            self._decisions.stop()
        for step in self.steps.values():
            step.task.cancel()

    def _go_on(self) -> None:
        """Wake each step that a replay might find able to move."""
        self.resting, deferred, self._deferred = False, self._deferred, {}
        due = self.steps.due_before(self.host.now() + 1)
        for step in sorted({*deferred, *due, *self.steps.attentive()}, key=_number):
            step.wake()
        self._look_for_news()

    def _begin(self, code: AgentCode, *, silent: bool = False) -> None:
        self._code = code
        self.replay = Replay(self.recorder, self.values, self.sleep, silent=silent)
        self.replay.begin(code(self))

    def rehearse(self, code: AgentCode, record: Record) -> Replay:
        """Replay a fork of the record, calling and storing nothing. Never call this in a task."""
        trial = Execution(self.host, self.agent, Recorder(record, self.host.now, None))
        trial.values = self.values
        trial._begin(code, silent=True)
        try:
            trial.replay.advance()
        finally:
            trial.replay.close()
        return trial.replay

    def _advance_soon(self) -> None:
        if not self._advance_scheduled:
            self._advance_scheduled = True
            self.loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._advance_scheduled = False
        self.makes_way()
        if self.settled or self.replay.halted:
            self.review()
            return
        try:
            self.replay.advance()
            if self.replay.reordering or self.cancel_asked:
                self._redirect_code()
        except BaseException as fault:
            self._settle(fault)
            return
        if self.replay.divergence:
            self._settle()
        # If all open steps are new, each stores or parks, so the last outcome shares its commit.
        elif not 0 < self._follow_code() == len(self.steps):
            self.review()

    def _redirect_code(self) -> None:
        while self.replay.reordering:
            self.replay.close()
            self.recorder.add(self.replay.reordering)
            self._begin(self._code)
            self._unchecked += self.steps
            self.replay.advance()
        while self.cancel_asked and (stage := self._next_cancel_stage()):
            self.recorder.add(stage)
            self.values.cancelled = stage.stage == "stopping"
            self._watch_time()
            self.replay.advance()
            for step in self.steps.values():
                step.wake()

    def _next_cancel_stage(self) -> e.Cancelling | None:
        if self.cancelled:
            return None
        at, rehearse = self.recorder.stamp(), partial(self.rehearse, self._code)
        deadline = at + int(self.agent.spec.cancel_timeout * SECOND)
        return cancelling.next_stage(self.replay, at, deadline, not self.steps, rehearse)

    def _follow_code(self) -> int:
        """Start the steps that it has asked for, and say how many. Abandon those it has dropped."""
        replay, record, before = self.replay, self.record, len(self.steps)
        holding_back = self._restart() == "later"
        self._holding_back |= holding_back  # until a review has woken the steps that it held
        for number, (perform, reports) in replay.take_wanted().items():
            if holding_back and not restarts.is_unsettled(record.steps[number]):
                replay.wanted[number] = perform, reports
            elif number not in self.steps:  # as it is if the code was run again
                self.steps.add(step := Step(self, record.steps[number], reports, self.begun))
                self._unchecked.append(number)
                step.task = self.loop.create_task(self._perform(step, perform))
                self.begun = None
        if record.timed_out or self.cancelled or (replay.over and not replay.withdrawing):
            self._halt()
        if record.cancelling:
            self._follow_cancel(record.cancelling)
        self._abandon_dropped()
        return len(self.steps) - before

    def _abandon_dropped(self) -> None:
        """While waits are being withdrawn, the other steps go on."""
        replay = self.replay
        self._unchecked += replay.take_dropped()
        if not (numbers := replay.withdrawing):
            numbers, self._unchecked = self._unchecked, []
        for number in sorted(numbers):
            if (step := self.steps.get(number)) and not step.abandoned and replay.unwanted(number):
                step.abandon()

    def _follow_cancel(self, stage: e.Cancelling) -> None:
        replay = self.replay
        for number, step in self.steps.items():
            step.unattended = replay.cancelled or number in replay.cleanups
            earlier = stage.stage == "stopping" or number < (replay.first_handler or 0)
            if earlier and not step.cancelled:
                step.cancel()

    async def _perform(self, step: Step, perform: Perform) -> None:
        try:
            try:
                (result, failure), error = await _outcome(step, perform), None
            except (StepFailed, Rejected, WaitTimeout, Abandoned, CutOff) as problem:
                if self.restarted_by:  # or code that resumed after a crash would see a failure
                    self.steps.remove(step.state.asked.step)
                    self._advance_soon()
                    return
                failure = _FAILURES.get(type(problem), "failed")
                result, error = e.NOTHING, describe(problem)
                self.recorder.give_up(step.state, error)
            outcome = self.recorder.finish(
                step.state, step.reports, result, failure, error, step.context, step.usage
            )
            self.steps.remove(outcome.step)
            if step.write:
                self._wrote += (step,)
            if self._yielding and self.record.cleared:
                self.leave()
            self._advance_soon()
        except asyncio.CancelledError:
            pass  # nobody awaits this task, and the traceback would keep a suspended run in memory
        except BaseException as fault:  # a validator may raise anything
            self._settle(fault)

    def _halt(self, interruption: str | None = None) -> None:
        """The run's outcome is known, and only its calls remain to be settled."""
        self.replay.halt()
        for step in self.steps.values():
            if self.cancelled:
                step.cancel()
            else:
                step.abandon(interruption)

    def _time_out(self) -> None:
        if self.record.timed_out or (self.replay.over and not self.steps):
            return
        if self.record.cancelling:
            self.out_of_time = self.values.cancelled = self._on("cancel")
        else:
            self.recorder.add(e.TimedOut(self.recorder.stamp(), self.agent.spec.timeout or 0))
        if self.steps:
            self._halt("the run timed out")

    def drop_code(self) -> None:
        if self._driven and not self.resting:
            self.replay.close()

    def forget_steps(self) -> None:
        """They refer back to the execution, and the cycle would keep its values in memory."""
        self.steps.forget()
        self._writes = [each for each in self._writes if not each[0].done()]
        self._decisions = None
        for name in ("_sleeps", "children"):
            vars(self).pop(name, None)


def _number(step: Step) -> int:
    return step.state.asked.step


async def _outcome(step: Step, perform: Perform) -> tuple[e.Stored, e.Failure | None]:
    failure: e.Failure | None = None
    published = True
    if step.journal_is_full and not step.begun:  # a sleep has no boundary of its own
        await step.boundary()
    try:
        value = await perform(step)
    except StopProcessing as stop:
        value, failure, published = stop.response, "stopped", stop.publish_outbound
    except AbortTool as abort:
        value, failure = abort.result, "aborted"
    if type(value) is not e.Stored:
        what, exact = f"the result of {step.state.asked.name}", step.exact and failure != "stopped"
        value = await step.values.store(value, what, exact=exact)
    return value if published else structs.replace(value, unpublished=True), failure
