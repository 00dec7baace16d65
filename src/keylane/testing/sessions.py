"""Sessions, kept in memory."""

import itertools
from collections import ChainMap
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass, field

import msgspec
from msgspec import structs

from keylane.journal.changes import WaitRow
from keylane.journal.entries import Decision
from keylane.journal.sessions import Addition, Closing, Head, Opening, Saved


@dataclass
class _Session:
    head: Head
    opened_by: str = ""  # the latest run to open it
    expires_at: int | None = None
    summary: str | None = None
    turns: dict[int, str] = field(default_factory=dict)
    drafts: dict[tuple[str, str | None], str] = field(default_factory=dict)  # by run and slot
    answered: dict[str, int] = field(default_factory=dict)  # each agent's latest turn
    writers: dict[int, str] = field(default_factory=dict)  # of the answered turns
    browser_state: str | None = None

    def append(self, body: str | None, replaced: list[int]) -> None:
        self.head = structs.replace(self.head, runs=self.head.runs + 1)
        self.turns = {n: turn for n, turn in self.turns.items() if n not in replaced}
        if body is not None:
            self.turns[self.head.runs] = body


class MemorySessions:
    def __init__(self, live_runs: Container[str], waits: dict[str, WaitRow]) -> None:
        self._waits = ChainMap(waits)
        self._live_runs = live_runs
        self._sessions: dict[str, _Session] = {}
        self._lives = itertools.count(1)

    def copy_from(self, other: "MemorySessions", later: int) -> None:
        """With the time that each has left to live, for a clock that is `later`."""
        self._lives, self._sessions = other._lives, deepcopy(other._sessions)
        self._waits.maps += other._waits.maps
        for session in self._sessions.values():
            session.expires_at = session.expires_at and session.expires_at + later

    def _find(self, head: Head) -> _Session | None:
        session = self._sessions.get(head.session_id)
        return session if session and session.head.life == head.life else None

    def _expired(self, session: _Session, now: int) -> bool:
        runs = session.opened_by, *(run_id for run_id, _ in session.drafts)
        idle = not any(run_id in self._live_runs for run_id in runs)
        return idle and session.expires_at is not None and session.expires_at <= now

    async def open(self, opening: Opening) -> tuple[Head, list[str]]:
        session = self._sessions.get(opening.session_id)
        if not session or self._expired(session, opening.now):
            head = Head(opening.session_id, next(self._lives), 0, 0, 0)
            session = self._sessions[opening.session_id] = _Session(head)
        session.opened_by, session.expires_at = opening.run_id, opening.expires_at
        drafts = [
            draft
            for (run_id, _), draft in session.drafts.items()
            if run_id == opening.run_id or run_id not in self._live_runs
        ]
        return structs.replace(session.head, answered=session.answered.get(opening.author)), drafts

    async def keep_draft(self, head: Head, run_id: str, draft: str, now: int) -> None:
        if session := self._find(head):
            session.drafts[run_id, head.slot] = draft

    async def close_draft(self, closing: Closing) -> None:
        for session in self._sessions.values():
            if session.drafts.get(name := (closing.run_id, closing.slot)) == closing.draft:
                del session.drafts[name]
                if closing.body is not None:
                    session.append(closing.body, closing.replaced)

    async def history(self, head: Head) -> list[tuple[int, str]]:
        if not (session := self._find(head)):
            return []
        summary = [(session.head.summarised, session.summary)] if session.summary else []
        return [*summary, *((n, turn) for n, turn in session.turns.items() if n <= head.runs)]

    async def is_intact(self, head: Head) -> bool:
        return self._find(head) is not None

    async def decisions(self, tokens: list[str]) -> dict[str, Decision | None]:
        waits = (self._waits[token] for token in tokens if token in self._waits)
        return {
            wait.token: msgspec.json.decode(wait.decision or "null", type=Decision | None)
            for wait in waits
        }

    async def browser_state(self, head: Head) -> str | None:
        session = self._find(head)
        return session.browser_state if session else None

    async def keep_browser_state(self, head: Head, author: str, state: str) -> None:
        if (session := self._find(head)) and session.answered.get(author, 0) <= head.runs:
            session.browser_state = state

    async def save(self, head: Head, addition: Addition) -> Saved:
        if not (session := self._find(head)):
            return "deleted"
        if session.answered.get(addition.author, 0) > head.runs:
            known = map(session.writers.get, (*session.turns, *session.answered.values()))
            return "saved" if addition.writer in known else "overtaken"
        through = addition.summarised
        saw_all = through <= head.runs or session.head.runs == head.runs
        session.append(addition.body, addition.replaced)
        if addition.summary is not None and saw_all and through > session.head.summarised:
            session.summary = addition.summary
            session.turns = {n: turn for n, turn in session.turns.items() if n > through}
            session.head = structs.replace(session.head, summarised=through)
        session.head = structs.replace(session.head, prompt_tokens=addition.prompt_tokens)
        session.answered[addition.author] = session.head.runs
        session.writers[session.head.runs] = addition.writer
        session.drafts.pop((addition.run_id, head.slot), None)
        session.expires_at = addition.expires_at
        return "saved"
