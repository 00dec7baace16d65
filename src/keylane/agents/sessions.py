"""A run's session: opened by one step and saved by another.

The journal holds only where the session stood. Its history is read when a step needs it, so a
run's record does not grow with the session, and never holds its cookies.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

import msgspec

from keylane.agents.handover import ancestors_in_scope
from keylane.agents.session_opening import expiry, guards_output, open_step
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal.changes import as_text
from keylane.journal.conversation import doubts, turns
from keylane.journal.sessions import Addition, Head
from keylane.messages.conversations import Doubt, Message, Turn
from keylane.project import spec


async def open_session(
    steps: Steps, question: Message, asked_in: tuple[str, str] | None = None
) -> "Session | None":
    """None if the agent has no session, or its key does not resolve.

    A linked run goes on in the scope and the session that its call was `asked_in`.
    """
    if not steps.takes("session", steps.agent.spec.session):
        return None
    head = await steps.replay.ask(
        "session", "open", lambda step: open_step(step, steps, question, asked_in)
    )
    return Session(steps, msgspec.convert(head, Head)) if head else None


class Session:
    def __init__(self, steps: Steps, head: Head) -> None:
        self.head = head
        self._removed = not steps.agent.spec.session  # by a deploy, since the run opened it
        self.terms = steps.agent.spec.session or spec.SessionSpec(history=False, browser=False)
        self._steps = steps
        self._store = steps.execution.host.sessions
        self._author = steps.execution.host.names.original(steps.agent.name)
        self._turns: turns.History | None = None
        self._above: list[Message] | None = None
        self._attempts: turns.History = []  # at this run's event, which its turn will replace
        self._decisions: doubts.Decisions = {}
        self.doubts: list[Doubt] = []  # the open ones, once the history has been read

    async def read(self) -> turns.History:
        """Call it within a step."""
        if self._turns is None:
            rows = await self._store.history(self.head) if self.terms.history else []
            stored = turns.decode_history(rows)
            self._attempts = turns.attempts_in(stored, self.head.replaces, self.head.slot)
            replaced = {number for number, _ in self._attempts}
            kept = [(number, turn) for number, turn in stored if number not in replaced]
            tokens = [doubt.token for doubt in doubts.doubts_in(kept)]
            self._decisions = await self._store.decisions(tokens)
            self._turns, self.doubts = kept, doubts.still_open(kept, self._decisions)
        return self._turns

    async def history(self, through: int | None = None) -> list[Message]:
        """The stored messages, or those of the runs up to `through`. Call it within a step."""
        kept = (turn for number, turn in await self.read() if through is None or number <= through)
        return [message for turn in turns.in_order(kept) for message in self._as_shown(turn)]

    async def handed_over(self) -> list[Message]:
        """The turns so far of the runs above this one. Call it within a step."""
        if self._above is None:
            above: list[Message] = []
            due = {*self.head.within} - {turn.run_id for _, turn in await self.read()}
            for each in await ancestors_in_scope(self._steps) if due and self.terms.history else ():
                if each.run_id in due:
                    above = [*await each.messages(self._steps), *above]
            self._above = above
        return self._above

    async def is_intact(self) -> bool:
        """If not, what the run has read may be erased, and no summary of it is kept."""
        return await self._store.is_intact(self.head)

    def _as_shown(self, turn: Turn) -> list[Message]:
        """Another agent's model may take other files than this one's."""
        others = self.terms.scope and turn.agent != self._steps.agent.name
        messages = map(turns.with_named_files, turn.messages) if others else turn.messages
        return [doubts.up_to_date(each, self._decisions) for each in messages]

    async def as_kept(self, messages: list[Message]) -> list[Message]:
        """The run's turn as it will be stored. Call it within a step."""
        if self.head.replaces:
            await self.read()
        redacted = map(self._steps.redactions.message, messages)
        kept = [turns.as_kept(each, guards_output(self._steps)) for each in redacted]
        return turns.merged(self._attempts, doubts.marked(kept, self._steps.execution.record))

    async def browser_state(self) -> str | None:
        """Call it from a tool, and keep it out of the step's result."""
        state: str | None = await self._from_tool(self._store.browser_state(self.head))
        return state

    async def keep_browser_state(self, state: str) -> None:
        """At once, not with the turn: a login has happened, whatever becomes of the run."""
        await self._from_tool(self._store.keep_browser_state(self.head, self._author, state))

    def _from_tool(self, query: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        worker_loop = self._steps.execution.loop
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(query, worker_loop))

    def check(self, messages: list[Message]) -> None:
        for message in messages if self.terms.history else ():
            if (size := turns.size_of(message)) > turns.MAX_MESSAGE_BYTES:
                raise StepFailed(
                    f"a message of {size:,} bytes is too large for a session, where one may be 5 MB"
                )

    async def _summary(self, own: Turn, through: int, text: str) -> str:
        history = [*await self.read(), (self.head.runs + 1, own)]
        covered = [(number, turn) for number, turn in history if number <= through]
        decisions = await self._store.decisions([it.token for it in doubts.doubts_in(covered)])
        carried = tuple(doubts.still_open(covered, decisions))
        return as_text(Turn(1, own.run_id, [Message("summary", text)], doubts=carried))

    async def save(
        self,
        messages: list[Message],
        prompt_tokens: int,
        summary: tuple[int, str] | None = None,
    ) -> None:
        """Add the run's turn. `summary` replaces the runs up to its number."""

        async def perform(step: Step) -> str:
            await step.boundary()
            self.check(messages)
            # The turn may be saved only once the replies that it is made of cannot be lost.
            await step.execution.save()
            await step.host.confirm_lease()
            await step.boundary()
            if self._removed:
                return "skipped"
            run_id, now = step.recorder.record.event.run_id, step.host.now()
            through, text = summary or (0, None)
            agent, kept = self._steps.agent.name, await self.as_kept(messages)
            turn = Turn(1, run_id, kept, agent, self.head.slot, within=self.head.within)
            summarised = await self._summary(turn, through, text) if text else None
            addition = Addition(
                writer=f"{run_id}/{step.state.asked.at}",
                author=self._author,
                run_id=run_id,
                body=as_text(turn) if self.terms.history else None,
                replaced=[number for number, _ in self._attempts],
                summary=summarised,
                summarised=through,
                prompt_tokens=prompt_tokens if self.terms.history and not summary else 0,
                now=now,
                expires_at=expiry(self.terms, now),
            )
            if (saved := await self._store.save(self.head, addition)) == "overtaken":
                raise StepFailed(_overlap(self.terms))
            return saved

        await self._steps.replay.ask("session", "save", perform)


def _overlap(terms: spec.SessionSpec) -> str:
    root, _, path = (terms.key or "").partition(".")
    if root == "input":
        rule = f"add `concurrency: {{key: {path}, on_conflict: queue}}` to the agent"
    elif root:
        rule = f"add a `concurrency` rule whose key is the field that {terms.key} comes from"
    else:
        rule = "give the session a key, and the agent a `concurrency` rule with the same key"
    return (
        "another run of the agent answered in this session while this one was going on, so this "
        f"run's reply was dropped. To make the runs of a session take turns, {rule}."
    )
