"""Signals for a key."""

from contextlib import suppress
from typing import Annotated

from fastapi import Query

from keylane.errors import Unreachable
from keylane.lanes.signals import DEFAULT_KEEP_FOR
from keylane.messages.api import Page
from keylane.messages.waits import KeySignal
from keylane.operations.signals import listing, sending
from keylane.web.api.shapes import IdempotencyKey, OfAgent, any_json
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, RawBody, Router, Stores, Who

router = Router(tags=["Waits"], dependencies=OPERATOR_ONLY)


class OfKey(OfAgent):
    key: str | None = None


@router.post("/agents/{agent}/signals/{name:path}", openapi_extra=any_json("Its value."))
def signal_key(
    stores: Stores,
    who: Who,
    agent: str,
    name: str,
    key: Annotated[str, Query(description="The agent's concurrency key, as text.")],
    value: RawBody,
    keep_for: Annotated[
        float, Query(description="Seconds for which it is kept, if no run takes it.")
    ] = DEFAULT_KEEP_FOR,
    once: IdempotencyKey = None,
) -> KeySignal:
    """Send a signal to the run that holds a key, or else to the key's next run."""
    with stores.database() as db:
        sending.require_keyed(db, agent)
    sent = sending.signal_key(
        stores.sender(), agent, key, name, value, who.name, keep_for=keep_for, event_id=once
    )
    with suppress(Unreachable):  # it is sent, and a 503 would have it sent again
        return sending.once_stored(stores.database, sent)
    return sent


@router.get("/kept-signals")
def list_kept_signals(stores: Stores, asked: Annotated[OfKey, Query()]) -> Page[KeySignal]:
    """The signals for keys that no run has taken yet, oldest first."""
    with stores.database() as db:
        found = listing.list_kept(
            db, agent=asked.agent, key=asked.key, after=asked.cursor, limit=asked.limit + 1
        )
        total = listing.count_kept(db, agent=asked.agent, key=asked.key)
    return page_of(found, asked.limit, "signal_id", total)
