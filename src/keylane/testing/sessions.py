"""Sessions, kept in memory."""

import itertools
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass, field

from msgspec import structs

from keylane.journal.sessions import Addition, Head, Opening, Saved


@dataclass
class _Session:
    head: Head
    opened_by: str = ""  # the latest run to open it
    writer: str | None = None  # of the latest save
    expires_at: int | None = None
    summary: str | None = None
    turns: dict[int, Addition] = field(default_factory=dict)
    browser_state: str | None = None


class MemorySessions:
    def __init__(self, live_runs: Container[str]) -> None:
        self._live_runs = live_runs
        self._sessions: dict[str, _Session] = {}
        self._lives = itertools.count(1)

    def copy_from(self, other: "MemorySessions", later: int) -> None:
        """With the time that each has left to live, for a clock that is `later`."""
        self._lives, self._sessions = other._lives, deepcopy(other._sessions)
        for session in self._sessions.values():
            session.expires_at = session.expires_at and session.expires_at + later

    def _find(self, head: Head) -> _Session | None:
        session = self._sessions.get(head.session_id)
        return session if session and session.head.life == head.life else None

    def _expired(self, session: _Session, now: int) -> bool:
        idle = session.opened_by not in self._live_runs
        return idle and session.expires_at is not None and session.expires_at <= now

    async def open(self, opening: Opening) -> Head:
        session = self._sessions.get(opening.session_id)
        if not session or self._expired(session, opening.now):
            head = Head(opening.session_id, next(self._lives), 0, 0, 0)
            session = self._sessions[opening.session_id] = _Session(head)
        session.opened_by, session.expires_at = opening.run_id, opening.expires_at
        return session.head

    async def history(self, head: Head) -> list[tuple[int, str]]:
        if not (session := self._find(head)):
            return []
        turns = [(n, turn.body) for n, turn in session.turns.items() if n <= head.runs]
        rows = [(session.head.summarised, session.summary), *turns]
        return [(number, text) for number, text in rows if text is not None]

    async def browser_state(self, head: Head) -> str | None:
        session = self._find(head)
        return session.browser_state if session else None

    async def keep_browser_state(self, head: Head, state: str) -> None:
        if (session := self._find(head)) and session.head.runs == head.runs:
            session.browser_state = state

    async def save(self, head: Head, addition: Addition) -> Saved:
        if not (session := self._find(head)):
            return "deleted"
        if session.head.runs != head.runs:
            turn = session.turns.get(head.runs + 1)
            repeated = addition.writer in (session.writer, turn and turn.writer)
            return "saved" if repeated else "overtaken"
        if addition.body is not None:
            session.turns[head.runs + 1] = addition
        if addition.summary is not None:
            session.summary = addition.summary
            session.turns = {n: t for n, t in session.turns.items() if n > addition.summarised}
        session.head = structs.replace(
            head,
            runs=head.runs + 1,
            summarised=max(head.summarised, addition.summarised),
            prompt_tokens=addition.prompt_tokens,
        )
        session.writer, session.expires_at = addition.writer, addition.expires_at
        return "saved"
