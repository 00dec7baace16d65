"""What a run needs of its session's store. Turns and summaries are opaque text here."""

from typing import Literal, Protocol

from msgspec import Struct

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
