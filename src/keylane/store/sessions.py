"""Sessions, kept in PostgreSQL."""

from typing import Any

import msgspec
from msgspec import structs

from keylane.journal.entries import Decision
from keylane.journal.sessions import Addition, Closing, Head, Opening, Saved
from keylane.store.pool import Queries


def decisions_of(rows: list[Any]) -> dict[str, Decision | None]:
    return {
        token: msgspec.json.decode(it, type=Decision) if it else None for token, _, it, *_ in rows
    }


class PostgresSessions:
    def __init__(self, pool: Queries) -> None:
        self._query = pool.query

    async def open(self, opening: Opening) -> tuple[Head, list[str]]:
        await self._query("delete_session_if_expired", **structs.asdict(opening))
        [(*row, erasures, drafts)] = await self._query("open_session", **structs.asdict(opening))
        return structs.replace(Head(opening.session_id, *row), erasures=erasures), drafts

    async def keep_draft(self, head: Head, run_id: str, draft: str, now: int) -> None:
        names = {"life": head.life, "run_id": run_id, "slot": head.slot}
        await self._query("keep_draft", **names, draft=draft, now=now)

    async def close_draft(self, closing: Closing) -> None:
        await self._query("close_draft", **structs.asdict(closing))

    async def history(self, head: Head) -> list[tuple[int, str]]:
        return await self._query("read_history", **structs.asdict(head))

    async def is_intact(self, head: Head) -> bool:
        return bool(await self._query("session_is_intact", **structs.asdict(head)))

    async def decisions(self, tokens: list[str]) -> dict[str, Decision | None]:
        if not tokens:
            return {}
        return decisions_of(await self._query("read_decisions", run_id=None, tokens=tokens))

    async def browser_state(self, head: Head) -> str | None:
        rows = await self._query("read_browser_state", life=head.life)
        return rows[0][0] if rows else None

    async def keep_browser_state(self, head: Head, author: str, state: str) -> None:
        found = {"life": head.life, "runs": head.runs, "erasures": head.erasures}
        await self._query("keep_browser_state", **found, author=author, state=state)

    async def save(self, head: Head, addition: Addition) -> Saved:
        found = {"life": head.life, "runs": head.runs, "slot": head.slot, "erasures": head.erasures}
        fields = structs.asdict(addition) | found
        if await self._query("save_turn", **fields):
            return "saved"
        if not (rows := await self._query("turn_was_saved", **fields)):
            return "deleted"
        return "saved" if rows[0][0] else "overtaken"
