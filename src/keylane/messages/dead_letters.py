"""Dead letters, as the commands and the API show them."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

EMIT_ROLE = "emit"
State = Literal["open", "replayed", "dismissed"]
Became = Literal["run", "signal", "duplicate", "filtered", "dead_letter", "delivered", "sent"]


class Letter(Struct, frozen=True, kw_only=True):
    letter_id: str
    at: datetime  # when it was set aside
    role: str
    reason: str
    topic: str
    partition: int
    offset: int
    agents: list[str]
    connector: str | None
    key: str | None  # this and `preview` are cut short
    preview: str
    size: int
    replayed: bool = False
    run_id: str | None = None  # the one that its sender was given, or that of a result
    state: State = "open"

    @property
    def outbound_topic(self) -> str | None:
        """The topic that rejected it, if it is a result or an emitted record."""
        kind, _, topic = self.role.partition(".")
        return topic if kind in ("outbound", EMIT_ROLE) else None

    @property
    def emitted(self) -> bool:
        return self.role.startswith(f"{EMIT_ROLE}.")


class Outcome(Struct, frozen=True):
    """What a replay led to, for one agent."""

    became: Annotated[Became, Meta(description="`sent` if no more is known yet.")]
    agent: str | None = None
    run_id: Annotated[str | None, Meta(description="Its run, or the one that it repeats.")] = None
    letter_id: Annotated[str | None, Meta(description="The letter that it became.")] = None
    reason: Annotated[str | None, Meta(description="Why it was set aside again.")] = None


class Content(Struct, frozen=True):
    """Bytes, as text if they are UTF-8 and otherwise in base64."""

    encoding: Literal["utf-8", "base64"]
    data: str


class Header(Struct, frozen=True):
    name: str
    value: Content | None


class WholeLetter(Letter, frozen=True, kw_only=True):
    whole_key: Content | None
    value: Content
    headers: list[Header]
    truncated: Annotated[bool, Meta(description="It was too large to be kept whole.")]
    expires_at: datetime | None
    settled_at: datetime | None
    settled_by: str | None
    outcomes: list[Outcome]


class Replayed(Struct, frozen=True):
    """What became of one letter. A run id names no run if the event is refused or skipped."""

    letter_id: str
    run_ids: list[str]
    error: str | None = None  # why it was left where it is
    outcomes: list[Outcome] = []
    message: str = ""
    ok: Annotated[bool, Meta(description="False if it was left, or set aside again.")] = True


class Dismissed(Struct, frozen=True):
    letter_id: str
    message: str


class Tally(Struct, frozen=True, kw_only=True):
    """What was done to many letters, or with `dry_run` would be."""

    count: int
    dry_run: bool = False
    through: Annotated[
        str | None, Meta(description="From a dry run. Send it back to leave later letters alone.")
    ] = None
    outcomes: Annotated[
        dict[str, int], Meta(description="How often each came about. `left` is still open.")
    ] = {}
    message: str
    ok: bool = True


class Replays(Tally, frozen=True, kw_only=True):
    items: list[Replayed] = []
