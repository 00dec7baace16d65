"""Where sessions are kept. The bodies of turns and summaries are opaque text here."""

from typing import Literal, Protocol

from msgspec import Struct, structs

from keylane.store.pool import Pool

Saved = Literal["saved", "deleted", "overtaken"]


class Opening(Struct, frozen=True, kw_only=True):
    session_id: str
    agent: str
    key: str | None
    run_id: str
    now: int
    expires_at: int | None


class Head(Struct, frozen=True):
    """A session as a run found it. This, and nothing that the session holds, is journalled."""

    session_id: str
    life: int
    runs: int
    summarised: int
    prompt_tokens: int


class Addition(Struct, frozen=True, kw_only=True):
    """What one run saves. None leaves a field as it is."""

    writer: str  # the same each time that this save is tried
    body: str | None
    summary: str | None  # replaces the turns up to `summarised`
    summarised: int
    prompt_tokens: int
    now: int
    expires_at: int | None


class SessionStore(Protocol):
    async def open(self, opening: Opening) -> Head:
        """The session, made anew if there is none or it has expired."""

    async def history(self, head: Head) -> list[tuple[int, str]]:
        """The summary, if any, and then the turns, each with the number of its last run."""

    async def browser_state(self, head: Head) -> str | None: ...

    async def keep_browser_state(self, head: Head, state: str) -> None:
        """Unless another run has saved to the session since `head`."""

    async def save(self, head: Head, addition: Addition) -> Saved:
        """Add to the session, if it is still as `head` says. Safe to repeat."""


class PostgresSessions:
    def __init__(self, pool: Pool) -> None:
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
