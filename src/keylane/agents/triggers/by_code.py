"""The triggers of one call of users' code, which keeps its slot while it waits for them.

A child is known by its call, its agent, its payload and how many such the call has asked for. So
a call that is made again finds the same children, in whatever order it comes to them.
"""

import asyncio
from collections import Counter, OrderedDict
from contextlib import suppress

from keylane.agents.triggers.scopes import name_of
from keylane.agents.triggers.terms import Terms, answer_now, terms_of
from keylane.engine.child_rows import BY_CODE
from keylane.engine.execution import Execution
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal.values import digest, request_digest
from keylane.project.builtin.triggers import CALL_IS_OVER, Answer

# How long a call that is made again has to come back to its children, before it may start others.
RETURN_SECONDS = 5


class _Waiter(asyncio.Event):
    wanted = True  # until the code stops waiting

    def wake(self) -> None:
        self.set()


class CallTriggers:
    _state: "_Open | None" = None

    def __init__(self, execution: Execution, scope: tuple[object, ...], step: Step) -> None:
        self._terms: tuple[Execution, tuple[object, ...], Step] | None = execution, scope, step

    async def ask(self, name: str, arguments: bytes) -> Answer:
        if not self._terms:
            raise StepFailed(CALL_IS_OVER)
        state = self._state = self._state or _Open(*self._terms)
        waiter = _Waiter()
        work = asyncio.ensure_future(state.answer(terms_of(name, arguments), waiter))
        state.tasks.add(work)
        work.add_done_callback(state.tasks.discard)
        try:
            await asyncio.wait([work])
        finally:
            waiter.wanted = False
            waiter.wake()
        if work.cancelled():
            raise StepFailed(CALL_IS_OVER)
        return work.result()

    def wake(self) -> None:
        if self._state:
            self._state.wake()

    def close(self) -> None:
        state, self._state, self._terms = self._state, None, None
        if state:
            state.close()


class _Open:
    def __init__(self, execution: Execution, scope: tuple[object, ...], step: Step) -> None:
        self._execution, self._scope, self._step = execution, scope, step
        self.tasks: set[asyncio.Task[Answer]] = set()
        self._name = ""
        self._counts = Counter[str]()
        self._unclaimed: dict[str, set[str]] = {}  # the earlier calls' children, by agent
        self._awaited = OrderedDict[str, _Waiter]()
        self._naming = asyncio.Lock()
        self._claimed = asyncio.Condition()

    def wake(self) -> None:
        """One looks for them all."""
        if self._awaited:
            next(iter(self._awaited.values())).wake()

    def close(self) -> None:
        """A call that was only cut off may be made again, so its children go on."""
        for task in self.tasks:
            task.cancel()
        children = self._execution.children
        for link in self._awaited:
            children.drop(link) if self._step.abandoned else children.leave(link)
        self._awaited.clear()

    async def answer(self, terms: Terms, waiter: _Waiter) -> Answer:
        execution, link = self._execution, await self._link(terms)
        await self._step.host.confirm_lease()
        run_id = await terms.ask(execution, self._step, link)
        if terms.patience is not None:
            self._awaited[link] = waiter
        await asyncio.shield(execution.save())
        if terms.patience is None:
            return terms.started(run_id)
        try:
            with execution.children.watching(link, waiter):
                deadline = execution.host.now() + terms.patience
                return await self._outcome(link, run_id, deadline, waiter)
        finally:
            if self._awaited.pop(link, None):
                execution.children.leave(link)
                execution.save()
                self.wake()  # it may have been the one to look

    async def _outcome(self, link: str, run_id: str, deadline: int, waiter: _Waiter) -> Answer:
        execution = self._execution
        while waiter.wanted:
            waiter.clear()
            if isinstance(answer := await answer_now(execution, link, run_id, deadline), dict):
                return answer
            if answer:
                raise StepFailed(answer.error)
            await execution.host.await_children(waiter, deadline)
        return {}

    async def _link(self, terms: Terms) -> str:
        step, agent = self._step, self._step.host.names.original(terms.agent)
        async with self._naming:
            self._name = self._name or await name_of(step, self._scope)
            prefix = BY_CODE + digest(self._name.encode(), agent.encode())
            if agent not in self._unclaimed:
                is_first = step.state.attempts == 1 and not self._scope
                self._unclaimed[agent] = set(
                    () if is_first else await step.host.child_links(prefix)
                )
        kind = f"{prefix}/{request_digest(terms.payload)}"
        self._counts[kind] += 1
        link, unclaimed = f"{kind}/{self._counts[kind]}", self._unclaimed[agent]
        async with self._claimed:
            if link in unclaimed:
                unclaimed.remove(link)
                if not unclaimed:
                    self._claimed.notify_all()
                return link
            with suppress(TimeoutError):
                async with asyncio.timeout(RETURN_SECONDS):
                    await self._claimed.wait_for(lambda: not unclaimed)
                    return link
        raise StepFailed(
            f"{terms.agent} was not started: this call has run before, and then started it with "
            "another payload, so this could be a second run for the same work. Make the payload "
            "from the call's arguments and context, with no new id or time of day"
        )
