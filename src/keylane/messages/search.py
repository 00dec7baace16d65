"""What a search finds."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from keylane.messages.agents import SessionSummary
from keylane.messages.api import Page
from keylane.messages.dead_letters import Letter
from keylane.messages.runs import RunSummary
from keylane.messages.verdicts import Verdict


class Found(Struct, frozen=True):
    runs: Page[RunSummary]
    sessions: list[SessionSummary]
    dead_letters: Page[Letter]
    verdicts: Annotated[list[Verdict], Meta(description="Of other systems' runs with that id.")]


class RunHit(RunSummary, frozen=True, kw_only=True):
    path: Annotated[str, Meta(description="The first place in its payload that has the text.")]


class FoundInPayloads(Struct, frozen=True):
    runs: list[RunHit]
    next: Annotated[
        str | None, Meta(description="The cursor, while older runs are left. `runs` may be empty.")
    ]
    searched_to: Annotated[
        datetime | None, Meta(description="With `next`, the time of the last run that was read.")
    ]
    dead_letters: Annotated[list[Letter], Meta(description="Up to `limit`, on the first page.")]
    total_dead_letters: int
