"""Submitting an event."""

import asyncio
import time
from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import APIRouter, Header, Query, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from keylane.errors import Conflict, NotFound, Unreachable, UsageError
from keylane.messages.results import Result
from keylane.operations import runs
from keylane.operations.events import MAX_EVENT_ID_LENGTH
from keylane.operations.recipients import recipients
from keylane.store import outbox
from keylane.store.database import Database
from keylane.web.api.shapes import any_json
from keylane.web.backend import Backend
from keylane.web.context import OPERATOR_ONLY, Stores
from keylane.web.replies import reply

router = APIRouter(tags=["Events"], dependencies=OPERATOR_ONLY)

Answer = TypeVar("Answer")
ADMISSION_SECONDS = 10
LETTERS_EVERY = 1.0  # seconds between looks for an event among the dead letters


@router.post(
    "/agents/{agent}/events", status_code=202, openapi_extra=any_json("The event.", required=True)
)
async def submit_event(
    request: Request,
    stores: Stores,
    agent: str,
    key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            min_length=1,
            max_length=MAX_EVENT_ID_LENGTH,
            description="The event id. Events with the same id in the same lane are one run.",
        ),
    ] = None,
    wait: Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the result.")] = 0,
) -> Response:
    """Send an event to an agent. Answers 202 with its run id, or 200 with its result."""
    await run_in_threadpool(_require_agent, stores, agent)
    sender = await run_in_threadpool(stores.sender)
    request.state.body_limit = sender.event_limit
    event_id = key and key.encode("latin-1").decode(errors="backslashreplace")
    sent = await run_in_threadpool(sender.send, agent, await request.body(), event_id)
    deadline, run_id = time.monotonic() + wait, sent
    if key or wait:
        # The id that was sent also finds the first run of a duplicate, so it is a safe answer.
        run_id = await _admitted(request, stores, sent, wait or ADMISSION_SECONDS) or sent
    if wait and (result := await _result(request, stores, run_id, deadline)):
        return reply(result)
    return reply({"run_id": run_id, "agent_name": agent}, 202)


def _require_agent(stores: Backend, agent: str) -> None:
    with stores.database() as db:
        known = recipients(db)
    try:
        known.check(agent)
    except UsageError as error:
        raise NotFound(str(error)) from None


async def _admitted(request: Request, stores: Backend, sent: str, seconds: float) -> str | None:
    """The run that an event made or was a duplicate of, if that is known in time."""
    deadline = time.monotonic() + seconds
    while True:
        left = min(deadline - time.monotonic(), LETTERS_EVERY)
        found = await _poll(request, stores, lambda db: runs.resolve_ids(db, [sent]), left)
        if found:
            return found[sent]
        if found is None or time.monotonic() >= deadline or request.app.state.stopping.is_set():
            return None
        if cause := await run_in_threadpool(stores.set_aside_event, sent):
            raise Conflict(cause)


async def _result(request: Request, stores: Backend, run_id: str, deadline: float) -> Result | None:
    def ends(db: Database) -> dict[str, Result | None]:
        return runs.ends(db, [run_id], stores.artifacts)

    ended = await _poll(request, stores, ends, deadline - time.monotonic())
    if not ended:
        return None
    if result := ended[run_id]:
        return result
    outbox.hurry()
    # A new poll, because the pauses of the first have grown with the run's length.
    return await _poll(
        request, stores, lambda db: ends(db).get(run_id), deadline - time.monotonic()
    )


async def _poll(
    request: Request, stores: Backend, ask: Callable[[Database], Answer], seconds: float
) -> Answer | None:
    """The first answer that is not empty. No thread or connection is held between tries."""

    def once() -> Answer:
        with stores.database() as db:
            return ask(db)

    deadline, pause = time.monotonic() + seconds, 0.01
    try:
        while not (answer := await run_in_threadpool(once)) and time.monotonic() < deadline:
            if request.app.state.stopping.is_set():
                break
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, 0.5)
    except Unreachable:  # the event is sent, and a 503 would have it sent again
        return None
    return answer
