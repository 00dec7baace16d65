"""What a run needs of its session's store. Turns, drafts and summaries are opaque text here."""

from typing import Literal, Protocol

from msgspec import Struct

from keylane.journal.entries import Decision

ALL_RUNS = 2**62  # as a head's `runs`, to read every turn

Saved = Literal["saved", "deleted", "overtaken"]


class Opening(Struct, frozen=True, kw_only=True):
    session_id: str
    agent: str
    author: str  # the agent's original name
    scope: str | None
    key: str | None
    run_id: str
    now: int
    expires_at: int | None


class Head(Struct, frozen=True, omit_defaults=True):
    """A session as a run found it. This, and nothing that the session holds, is journalled."""

    session_id: str
    life: int
    runs: int
    summarised: int
    prompt_tokens: int
    answered: int | None = None  # the number of the agent's latest answered turn
    slot: str | None = None  # which of the run's turns this is: a sequence may have several
    replaces: tuple[str, ...] = ()  # the runs whose turn in this slot was for the same event
    erasures: int = 0  # how often turns had been erased from it
    within: tuple[str, ...] = ()  # the runs above it whose turns were open, the nearest first


class Addition(Struct, frozen=True, kw_only=True):
    """What one run saves. None leaves a field as it is."""

    writer: str  # the same each time that this save is tried
    author: str
    run_id: str
    body: str | None
    replaced: list[int]  # the numbers of the turns that this one takes the place of
    summary: str | None  # replaces the turns up to `summarised`
    summarised: int
    prompt_tokens: int
    now: int
    expires_at: int | None


class Closing(Struct, frozen=True, kw_only=True):
    """A draft that becomes a turn."""

    life: int
    run_id: str
    slot: str
    draft: str
    body: str | None  # None if the run did save its turn
    replaced: list[int]


class SessionStore(Protocol):
    async def open(self, opening: Opening) -> tuple[Head, list[str]]:
        """The session, made anew if there is none or it has expired.

        With it come the drafts of this run, and of those that have ended, oldest first.
        """

    async def keep_draft(self, head: Head, run_id: str, draft: str, now: int) -> None: ...

    async def close_draft(self, closing: Closing) -> None:
        """Unless another process has."""

    async def history(self, head: Head) -> list[tuple[int, str]]:
        """The summary, if any, and then the turns, each with the number of its last run."""

    async def is_intact(self, head: Head) -> bool:
        """Whether it is still there, and no turn has been erased since `head`."""

    async def decisions(self, tokens: list[str]) -> dict[str, Decision | None]:
        """Of those waits that are still stored. None for one that is open."""

    async def browser_state(self, head: Head) -> str | None: ...

    async def keep_browser_state(self, head: Head, author: str, state: str) -> None:
        """Unless another run of the agent has saved to the session since `head`, or an erasure."""

    async def save(self, head: Head, addition: Addition) -> Saved:
        """Append a turn, unless another run of the agent has since `head`. Safe to repeat."""
