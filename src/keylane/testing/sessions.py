"""Sessions, kept in memory."""

import itertools
from dataclasses import dataclass, field

from msgspec import structs

from keylane.journal.sessions import Addition, Head, Opening, Saved


@dataclass
class _Kept:
    head: Head
    expires_at: int | None = None
    history: list[tuple[int, str]] = field(default_factory=list)
    writers: set[str] = field(default_factory=set)
    browser_state: str | None = None


class MemorySessions:
    def __init__(self) -> None:
        self._sessions: dict[str, _Kept] = {}
        self._lives = itertools.count(1)

    def _find(self, head: Head) -> _Kept | None:
        kept = self._sessions.get(head.session_id)
        return kept if kept and kept.head.life == head.life else None

    async def open(self, opening: Opening) -> Head:
        kept = self._sessions.get(opening.session_id)
        if not kept or (kept.expires_at and kept.expires_at <= opening.now):
            head = Head(opening.session_id, next(self._lives), 0, 0, 0)
            kept = self._sessions[opening.session_id] = _Kept(head)
        kept.expires_at = opening.expires_at
        return kept.head

    async def history(self, head: Head) -> list[tuple[int, str]]:
        kept = self._find(head)
        return [row for row in kept.history if row[0] <= head.runs] if kept else []

    async def browser_state(self, head: Head) -> str | None:
        kept = self._find(head)
        return kept.browser_state if kept else None

    async def keep_browser_state(self, head: Head, state: str) -> None:
        if (kept := self._find(head)) and kept.head.runs == head.runs:
            kept.browser_state = state

    async def save(self, head: Head, addition: Addition) -> Saved:
        if not (kept := self._find(head)):
            return "deleted"
        if kept.head.runs != head.runs:
            return "saved" if addition.writer in kept.writers else "overtaken"
        if addition.body:
            kept.history.append((head.runs + 1, addition.body))
        if addition.summary:
            recent = [row for row in kept.history if row[0] > addition.summarised]
            kept.history = [(addition.summarised, addition.summary), *recent]
        kept.head = structs.replace(
            head,
            runs=head.runs + 1,
            summarised=max(head.summarised, addition.summarised),
            prompt_tokens=addition.prompt_tokens,
        )
        kept.writers.add(addition.writer)
        kept.expires_at = addition.expires_at
        return "saved"
