"""Sessions, kept in PostgreSQL."""

from msgspec import structs

from keylane.journal.sessions import Addition, Head, Opening, Saved
from keylane.store.pool import Queries


class PostgresSessions:
    def __init__(self, pool: Queries) -> None:
        self._query = pool.query

    async def open(self, opening: Opening) -> Head:
        await self._query("delete_session_if_expired", **structs.asdict(opening))
        [row] = await self._query("open_session", **structs.asdict(opening))
        return Head(opening.session_id, *row)

    async def history(self, head: Head) -> list[tuple[int, str]]:
        return await self._query("read_history", life=head.life, runs=head.runs)

    async def browser_state(self, head: Head) -> str | None:
        rows = await self._query("read_browser_state", life=head.life)
        return rows[0][0] if rows else None

    async def keep_browser_state(self, head: Head, state: str) -> None:
        await self._query("keep_browser_state", life=head.life, runs=head.runs, state=state)

    async def save(self, head: Head, addition: Addition) -> Saved:
        fields = structs.asdict(addition) | {"life": head.life, "runs": head.runs}
        if await self._query("save_turn", **fields):
            return "saved"
        if not (rows := await self._query("turn_was_saved", **fields)):
            return "deleted"
        return "saved" if rows[0][0] else "overtaken"
