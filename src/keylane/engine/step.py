"""One step in progress: how it calls users' code, waits, and is told to stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from keylane.calls.call import Call, NotMade, Order, Process
from keylane.calls.limits import Place
from keylane.calls.transport import ProcessLost
from keylane.clock import SECOND
from keylane.engine import tracebacks
from keylane.engine.host import Host
from keylane.engine.values import Values
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal.logs import Speaker
from keylane.journal.receipts import note_progress
from keylane.journal.recorder import Recorder
from keylane.journal.values import digest
from keylane.messages.results import TokenUsage
from keylane.project.model import Agent

Perform = Callable[["Step"], Awaitable[Any]]
Mode = Literal["busy", "parked", "lingering"]
Purpose = Literal["read", "write", "settle"]

# How long an interrupted async call gets to unwind before its run gives up the slot.
UNWINDING_SECONDS = 0.1
RESERVING_SECONDS = 0.25  # how often a step that waits for a process looks whether it still may
NO_PERSON = "a cancelled run may not wait for a person or a signal"


class Abandoned(Exception):
    """Nobody wants this step's result any more."""


class CutOff(Exception):
    """A call was interrupted. It may still be executing: see `Step.linger`."""

    def __init__(self, why: str, call: Call) -> None:
        super().__init__(why)
        self.call = call


class Begun(NamedTuple):
    """An attempt that this worker stored on the fast path, and its call if it has made it."""

    keywords: dict[str, Any]
    call: Call | None


class Triggers(Protocol):
    """Starts the agents that one call asks for."""

    async def ask(self, name: str, arguments: bytes) -> dict[str, Any]: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Watch(Protocol):
    """Reads the decisions of many waits at once: see `large/decisions.py`."""

    def watch(self, token: str, wake: Callable[[], None]) -> None: ...

    def forget(self, token: str) -> None: ...

    def found(self, token: str) -> e.Decision | None: ...

    async def read(self, token: str) -> e.Decision | None: ...


class Owner(Protocol):
    """What a step needs of its `Execution`."""

    host: Host
    agent: Agent
    recorder: Recorder
    values: Values
    loop: asyncio.AbstractEventLoop
    notifications: int

    def decisions(self) -> Watch | None: ...

    def defers(self, step: "Step") -> bool: ...

    def note_mode(self, step: "Step") -> None: ...

    @property
    def may_start(self) -> bool: ...

    @property
    def settled(self) -> bool: ...

    def leave(self) -> None: ...

    def holds_back(self, state: e.StepState) -> bool: ...

    def only_busy_with(self, *kinds: str) -> bool: ...

    def time_left(self) -> float | None: ...

    def save(self) -> asyncio.Future[None]: ...

    def review(self) -> None: ...

    def note_pausable_wait(self) -> None: ...


class Step:
    # busy: it needs the slot. parked: it needs nothing until `until`, or a notification.
    # lingering: a cut-off call of its own has yet to end.
    mode: Mode = "busy"
    until: int | None = None
    quiet = False  # parked, it sleeps through a notification that is not known to be for it
    counted = False  # whether the time until then counts toward the run's timeout
    abandoned = False
    cancelled = False  # with its run, so it settles no doubt
    unattended = False  # it undoes the work of a cancelled run, so it waits for nobody
    interruption: str | None = None  # why the call in flight must stop
    call: Call | None = None
    write: Call | None = None  # the call of its latest attempt, if that writes and was made
    keywords: dict[str, Any] | None = None  # of that call
    task: asyncio.Task[None]
    _process: Process | None = None  # reserved for its next call
    place: Place | None = None  # in a rate limit, for its next call
    _waker: asyncio.Future[None] | None = None
    new_triggers: "Callable[[Step], Triggers] | None" = None  # if its calls may start agents
    triggers: Triggers | None = None  # of the call that it watches

    # `perform` may set these, and they are stored with the outcome.
    context: e.Stored | None = None
    usage: TokenUsage | None = None
    exact = False  # whether its result keeps its type
    or_json = False  # whether one that cannot is stored as JSON
    exact_return = False  # likewise for what its tool returns, for the run or for `verify`

    def __init__(
        self, execution: Owner, state: e.StepState, reports: bool, begun: Begun | None
    ) -> None:
        self.execution = execution
        self.state = state
        self.reports = reports  # whether its outcome is reported as progress
        self.host = execution.host
        self.recorder = execution.recorder
        self.values = execution.values
        self.begun = begun
        if begun:
            self.call, self.keywords = begun.call, begun.keywords
            self.write = begun.call if state.effect == "attempted" else None

    def _become(self, mode: Mode) -> None:
        self.mode = mode
        self.execution.note_mode(self)

    def wake(self) -> None:
        if self._waker and not self._waker.done() and not self.execution.defers(self):
            self._become("busy")
            self._waker.set_result(None)

    def abandon(self, interruption: str | None = None) -> None:
        self.abandoned = True
        self.interruption = self.interruption or interruption
        self.wake()

    def cancel(self) -> None:
        self.cancelled = True
        self.abandon("the run was cancelled")

    def interrupt(self, why: str) -> None:
        if self.call and not self.call.done:
            self.interruption = why

    def drop_call(self) -> None:
        """Nobody will watch it any more. Only a write that has begun goes on."""
        if self.call and self.call is self.write:
            self.call.withdraw()
        elif self.call:
            self.call.interrupt()

    async def _sleep(self, seconds: float | None) -> None:
        loop = self.execution.loop
        self._waker = waker = loop.create_future()
        timer = None if seconds is None else loop.call_later(max(seconds, 0), self.wake)
        try:
            await waker
        finally:
            if timer:
                timer.cancel()

    async def _park(
        self, until: int | None, *, counted: bool = False, timer: bool = True, quiet: bool = False
    ) -> None:
        """If every step is parked, the run is suspended. Unless it rests, this never returns."""
        self.release_process()
        self.until, self.counted, self.quiet = until, counted, quiet
        self._become("parked")
        abandoned = self.abandoned
        self.execution.review()
        if self.abandoned and not abandoned and not self.execution.settled:  # by that review
            self._become("busy")
            return
        await self._sleep((until - self.host.now()) / SECOND if until and timer else None)

    @property
    def journal_is_full(self) -> bool:
        """Then the run is handed over, and its next claim quarantines it."""
        return self.recorder.journal_bytes > self.host.max_journal_bytes

    @property
    def may_act(self) -> bool:
        """Whether it would pass a `boundary` at once."""
        may_start = self.execution.may_start and not self.execution.holds_back(self.state)
        return may_start and not self.abandoned and not self.journal_is_full

    async def boundary(self, *, even_if_abandoned: bool = False) -> None:
        """Pass before any new action. A run that is being handed over stops here."""
        while True:
            if self.abandoned and not even_if_abandoned:
                raise Abandoned
            if not self.execution.may_start or self.journal_is_full:
                await self._park(self.host.now(), timer=False)
            elif self.execution.holds_back(self.state) and not even_if_abandoned:
                await self._park(None)
            else:
                return

    async def reserve_process(self, *, even_if_abandoned: bool = False) -> None:
        """For its next call. It precedes the attempt, so a crash meanwhile leaves no doubt."""
        while not self._process:
            await self.boundary(even_if_abandoned=even_if_abandoned)
            reserving = self.host.processes.reserve()
            if not reserving.done():
                self.execution.save()  # an earlier step's outcome was to share the attempt's commit
            try:
                while not reserving.done() and self.execution.may_start:
                    if self.abandoned and not even_if_abandoned:
                        break
                    await asyncio.wait([reserving], timeout=RESERVING_SECONDS)
            finally:
                self._process = None if reserving.cancel() else reserving.result()

    def release_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.release()

    async def invoke(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
        *,
        timeout: float | None = None,
        purpose: Purpose = "read",
        isolated: bool = False,
    ) -> Any:
        """`call_once`, but a call that never began is made wherever the run goes on."""
        while True:
            if isolated:
                await self.reserve_process(even_if_abandoned=purpose == "settle")
            try:
                return await self.call_once(function, arguments, keywords or {}, timeout, purpose)
            except NotMade:
                await self.boundary(even_if_abandoned=purpose == "settle")

    async def call_once(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        timeout: float | None,
        purpose: Purpose,
    ) -> Any:
        """Call users' code once everything so far is stored.

        Raises what it raises, `CutOff` or `NotMade`. If the step is abandoned, a call to read is
        interrupted, one to write is left to finish, and one to settle an earlier write is still
        made.
        """
        await self.execution.save()
        await self.host.confirm_lease()
        if self.abandoned and purpose != "settle":
            raise Abandoned
        if self.place and self.host.now() > self.place.begin_by:
            self.release_process()
            raise NotMade("its place in a rate limit has lapsed")
        self.interruption = None
        progress = partial(note_progress, self.recorder.reporter.reported)
        asked = self.state.asked
        who = Speaker(self.recorder.log, asked.step, asked.name, asked.at)
        self.triggers = (
            self.new_triggers(self) if self.new_triggers and purpose != "settle" else None
        )
        ask = self.triggers.ask if self.triggers else None
        order = Order(function, arguments, keywords, who, progress, purpose == "write", ask)
        place, self._process = self._process or self.host.executor, None
        call = place.start(order, self.wake)
        if self.place:
            self.place.follow(call)
        return await self.watch(call, timeout, purpose)

    async def watch(self, call: Call, timeout: float | None, purpose: Purpose) -> Any:
        """The rest of `call_once`, for a call that has been started."""
        if self.new_triggers and self.begun and call is self.begun.call:
            self.triggers = self.new_triggers(self)
        try:
            return await self._watch(call, timeout, purpose)
        finally:
            if triggers := self.triggers:
                self.triggers = None
                triggers.close()

    async def _watch(self, call: Call, timeout: float | None, purpose: Purpose) -> Any:
        self.call = call
        if purpose == "write":
            self.write = call
        while not call.done:
            # Its time begins when it does, which another call that blocks the loop may delay.
            left = timeout and timeout - (time.monotonic() - call.began_at if call.began_at else 0)
            why = self.interruption
            if timeout and left is not None and left <= 0:
                why = f"it took longer than {timeout:g} s"
            elif self.abandoned and purpose == "read":
                why = why or "its result was no longer wanted"
            if why and not call.ended:
                call.interrupt()
                raise CutOff(why, call)
            if not self.execution.may_start:
                call.withdraw()
            if self.triggers:
                self.triggers.wake()
            await self._sleep(left + 0.001 if left and not call.ended else None)
        if isinstance(call.error, ProcessLost):
            if purpose != "write":  # or `linger` does
                self.report(call)
            raise CutOff(call.error.text, call)
        if call.error is None:
            return call.value
        self.report(call)
        if isinstance(call.error, Exception):
            raise call.error
        raise RuntimeError(f"it raised {call.error!r}")

    def report(self, call: Call) -> None:
        asked = self.state.asked
        if call.error is not None and asked.kind != "file":
            source = asked.name if asked.kind == "tool" else f"{asked.kind} {asked.name}"
            tracebacks.report(self.recorder, call.error, source, asked.step)

    async def linger(self, call: Call) -> None:
        """Wait for a cut-off call to end. The run keeps its key meanwhile, but not its slot."""
        if not call.done:
            await self._sleep(UNWINDING_SECONDS)
        while not call.done:
            self._become("lingering")
            self.execution.review()
            await self._sleep(None)
        self.report(call)

    async def pause(
        self, token: str, kind: e.WaitKind, until: int, *, even_if_abandoned: bool = False
    ) -> None:
        """A durable timer. On a resume, the token finds the time that was stored."""
        waits = self.recorder.record.waits
        if token not in waits:
            if until <= self.host.now():
                return
            self.recorder.open_wait(self.state, token, kind, None, until)
        deadline = waits[token].opened.deadline or 0
        while self.host.now() < deadline and not waits[token].decision:
            if self.abandoned and not even_if_abandoned:
                raise Abandoned
            await self._park(deadline, counted=kind == "backoff", quiet=True)
        self.recorder.close_wait(token, e.EXPIRED)

    @property
    def id(self) -> str:
        """The same on every worker, and unlike that of any other step."""
        return digest(f"{self.recorder.record.seed}/{self.state.asked.at}".encode())

    async def back_off(self, until: int) -> None:
        """For a step that is one attempt, and follows one that failed."""
        await self.pause(f"{self.id}.backoff", "backoff", until)

    async def await_notification(
        self, seen: int, until: int | None, *, even_if_abandoned: bool = False, quiet: bool = False
    ) -> None:
        """Park until then, unless the run has had more than `seen` notifications."""
        if seen == self.execution.notifications and (even_if_abandoned or not self.abandoned):
            await self._park(until, quiet=quiet)

    async def decision(self, token: str, *, even_if_abandoned: bool = False) -> e.Decision:
        """Wait for an open wait to be decided, or to expire."""
        wait, execution = self.recorder.record.waits[token], self.execution
        with self._watching(token) as watch:

            def news() -> object:
                told = watch.found(token) if watch else execution.notifications
                return told, self.abandoned, self.cancelled

            while not wait.decision:
                if self.cancelled or (self.abandoned and not even_if_abandoned):
                    raise Abandoned
                seen = news()
                if decision := await self._read_decision(token, watch):
                    await self.values.fetch(decision.value)
                    return decision
                if self.unattended and not self.cancelled:
                    raise StepFailed(NO_PERSON)
                if seen == news():
                    await self._park(wait.opened.deadline, quiet=bool(watch))
        await self.values.fetch(wait.decision.value)
        return wait.decision

    async def stored_decision(self, token: str) -> e.Decision | None:
        """What an open wait's row says, once everything so far is stored."""
        with self._watching(token) as watch:
            return await self._read_decision(token, watch)

    @contextmanager
    def _watching(self, token: str) -> Iterator[Watch | None]:
        """An effect's row may pass from one run to another, so its step always reads it itself."""
        is_effect = self.recorder.record.waits[token].opened.kind == "effect"
        if is_effect or not (watch := self.execution.decisions()):
            yield None
            return
        watch.watch(token, self.wake)
        try:
            yield watch
        finally:
            watch.forget(token)

    async def _read_decision(self, token: str, watch: Watch | None) -> e.Decision | None:
        if watch and (found := watch.found(token)):
            return found
        await self.execution.save()
        deadline = self.recorder.record.waits[token].opened.deadline
        if watch and not (deadline and deadline <= self.host.now()):
            return await watch.read(token)
        return await self.host.decision(token)
