"""Dead letters, as the commands and the API show them."""

from datetime import datetime

from msgspec import Struct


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

    @property
    def outbound_topic(self) -> str | None:
        """The topic that rejected it, if it is a result."""
        kind, _, topic = self.role.partition(".")
        return topic if kind == "outbound" else None


class Replayed(Struct, frozen=True):
    """What became of one letter. A run id names no run if the event is refused or skipped."""

    letter_id: str
    run_ids: list[str]
    error: str | None = None  # why it was left where it is


class Replays(Struct, frozen=True):
    items: list[Replayed]
