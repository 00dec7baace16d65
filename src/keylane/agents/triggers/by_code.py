"""The triggers of one call of users' code, which keeps its slot while it waits for them.

A child is known by its call, its agent, its payload and how many such the call has asked for. So
a call that is made again finds the same children, in whatever order it comes to them.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from weakref import WeakSet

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


class CallTriggers:
    _state: "_Open | None" = None

    def __init__(self, execution: Execution, scope: tuple[object, ...], step: Step) -> None:
        self._terms: tuple[Execution, tuple[object, ...], Step] | None = execution, scope, step

    async def ask(self, name: str, arguments: bytes) -> Answer:
        if not self._terms:
            raise StepFailed(CALL_IS_OVER)
        state = self._state = self._state or _Open(*self._terms)
        work = asyncio.ensure_future(state.answer(terms_of(name, arguments)))
        state.tasks.add(work)
        work.add_done_callback(state.tasks.discard)
        try:
            await asyncio.wait([work])
        finally:
            state.unwanted.add(work)
            state.wake()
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
        self.unwanted: WeakSet[asyncio.Task[Answer]] = WeakSet()  # the code has stopped waiting
        self._name = ""
        self._counts = Counter[str]()
        self._unclaimed: dict[str, set[str]] = {}  # the earlier calls' children, by agent
        self._awaited: set[str] = set()
        self._naming = asyncio.Lock()
        self._news = asyncio.Event()
        self._claimed = asyncio.Condition()

    def wake(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()

    def close(self) -> None:
        """A call that was only cut off may be made again, so its children go on."""
        for task in self.tasks:
            task.cancel()
        children = self._execution.children
        for link in self._awaited:
            children.drop(link) if self._step.abandoned else children.leave(link)
        self._awaited.clear()

    async def answer(self, terms: Terms) -> Answer:
        execution, link = self._execution, await self._link(terms)
        await self._step.host.confirm_lease()
        run_id = await terms.ask(execution, self._step, link)
        if terms.patience is not None:
            self._awaited.add(link)
        await asyncio.shield(execution.save())
        if terms.patience is None:
            return terms.started(run_id)
        try:
            return await self._outcome(link, run_id, execution.host.now() + terms.patience)
        finally:
            if link in self._awaited:
                self._awaited.remove(link)
                execution.children.leave(link)
                execution.save()

    async def _outcome(self, link: str, run_id: str, deadline: int) -> Answer:
        execution = self._execution
        while asyncio.current_task() not in self.unwanted:
            news = self._news
            if isinstance(answer := await answer_now(execution, link, run_id, deadline), dict):
                return answer
            if answer:
                raise StepFailed(answer.error)
            await execution.host.await_children(news, deadline)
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
