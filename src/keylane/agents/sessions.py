"""A run's session: opened by one step and saved by another.

The journal holds only where the session stood. Its history is read when a step needs it, so a
run's record does not grow with the session, and never holds its cookies.
"""

import asyncio
from collections.abc import Coroutine
from hashlib import blake2b
from typing import Any

import msgspec

from keylane.agents.steps import Steps
from keylane.clock import SECOND
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal.changes import as_text
from keylane.journal.sessions import Addition, Head, Opening
from keylane.lanes.keys import DotPath, decode_exactly, key_text, shown
from keylane.messages.conversations import Message, Turn
from keylane.project import spec

MAX_MESSAGE_BYTES = 5 * 1024 * 1024

_decode_turn = msgspec.json.Decoder(Turn).decode


def session_id(agent: str, key: str | None) -> str:
    name = agent if key is None else f"{agent}/{key}"  # an agent's name holds no slash
    return blake2b(name.encode(), digest_size=16, person=b"session").hexdigest()


async def open_session(steps: Steps) -> "Session | None":
    """None if the agent has no session, or its key does not resolve."""
    terms = steps.agent.spec.session
    if not steps.takes("session", terms):
        return None

    async def perform(step: Step) -> Head | None:
        await step.boundary()
        if not terms or (terms.key and (value := _find_key(steps, terms.key)) is None):
            return None
        key, agent, now = key_text(value) if terms.key else None, steps.agent.name, step.host.now()
        opening = Opening(
            session_id=session_id(step.host.names.original(agent), key),
            agent=agent,
            key=None if key is None else as_text(shown(key)),
            run_id=step.recorder.record.event.run_id,
            now=now,
            expires_at=_expiry(terms, now),
        )
        return await step.host.sessions.open(opening)

    head = await steps.replay.ask("session", "open", perform)
    return Session(steps, msgspec.convert(head, Head)) if head else None


def _find_key(steps: Steps, path: str) -> Any:
    root, _, rest = path.partition(".")
    payload = decode_exactly(steps.payload)
    return DotPath(rest).find(
        payload if root == "input" else steps.json_context() | {"payload": payload}
    )


def _expiry(terms: spec.SessionSpec, now: int) -> int | None:
    return now + int(terms.ttl * SECOND) if terms.ttl else None


class Session:
    def __init__(self, steps: Steps, head: Head) -> None:
        self.head = head
        self._removed = not steps.agent.spec.session  # by a deploy, since the run opened it
        self.terms = steps.agent.spec.session or spec.SessionSpec(history=False, browser=False)
        self._steps = steps
        self._store = steps.execution.host.sessions
        self._turns: list[tuple[int, Turn]] | None = None

    async def history(self, through: int | None = None) -> list[Message]:
        """The stored messages, or those of the runs up to `through`. Call it within a step."""
        if self._turns is None:
            rows = await self._store.history(self.head) if self.terms.history else []
            self._turns = [(number, _decode_turn(body)) for number, body in rows]
        turns = (turn for number, turn in self._turns if through is None or number <= through)
        return [message for turn in turns for message in turn.messages]

    async def browser_state(self) -> str | None:
        """Call it from a tool, and keep it out of the step's result."""
        state: str | None = await self._from_tool(self._store.browser_state(self.head))
        return state

    async def keep_browser_state(self, state: str) -> None:
        """At once, not with the turn: a login has happened, whatever becomes of the run."""
        await self._from_tool(self._store.keep_browser_state(self.head, state))

    def _from_tool(self, query: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        worker_loop = self._steps.execution.loop
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(query, worker_loop))

    def check(self, messages: list[Message]) -> None:
        for message in messages if self.terms.history else ():
            size = sum(
                len(t.encode()) for t in (message.text, *(c.arguments for c in message.calls))
            )
            if size > MAX_MESSAGE_BYTES:
                raise StepFailed(
                    f"a message of {size:,} bytes is too large for a session, where one may be "
                    "5 MB. The session is unchanged."
                )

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
            addition = Addition(
                writer=f"{run_id}/{step.state.asked.at}",
                body=as_text(Turn(1, run_id, messages)) if self.terms.history else None,
                summary=as_text(Turn(1, run_id, [Message("summary", text)])) if text else None,
                summarised=through,
                prompt_tokens=prompt_tokens if self.terms.history and not summary else 0,
                now=now,
                expires_at=_expiry(self.terms, now),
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
        "another run wrote to this session while this one was going on, so this run's turn was "
        f"not saved. To make the runs of a session take turns, {rule}."
    )
