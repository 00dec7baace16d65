"""Submitting an event."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from keylane.errors import Conflict, NotFound, Unreachable, UsageError
from keylane.messages.dead_letters import Letter
from keylane.messages.results import Result
from keylane.messages.runs import RunRef
from keylane.messages.traces import TRACE_HEADERS
from keylane.operations.dead_letters import why_no_run
from keylane.operations.events import MAX_EVENT_ID_LENGTH
from keylane.operations.following import Follower
from keylane.operations.recipients import recipients
from keylane.tracing.incoming import MAX_HEADER_LENGTH
from keylane.web.api.shapes import any_json
from keylane.web.backend import Backend
from keylane.web.replies import reply
from keylane.web.routing import OPERATOR_ONLY, Stores, json_response

router = APIRouter(tags=["Events"], dependencies=OPERATOR_ONLY)

ADMISSION_SECONDS = 10
LETTERS_EVERY = 1.0  # seconds between looks for an event among the dead letters


@router.post(
    "/agents/{agent}/events",
    status_code=202,
    openapi_extra=any_json("The event.", required=True),
    responses={200: json_response(Result), 202: json_response(RunRef)},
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
    body, headers = await request.body(), _trace_headers(request)
    sent = await run_in_threadpool(sender.send, agent, body, event_id, headers)
    answer = await _follow(request, stores, sent, wait) if key or wait else sent
    return reply(answer) if isinstance(answer, Result) else reply(RunRef(answer, agent), 202)


def _trace_headers(request: Request) -> dict[str, bytes]:
    """They go on as the record's own. Any other header may hold a credential."""
    given = {name: ",".join(request.headers.getlist(name)) for name in TRACE_HEADERS}
    fitting = (name for name, value in given.items() if 0 < len(value) <= MAX_HEADER_LENGTH)
    return {name: given[name].encode("latin-1") for name in fitting}


def _require_agent(stores: Backend, agent: str) -> None:
    with stores.database() as db:
        known = recipients(db)
    try:
        known.check(agent)
    except UsageError as error:
        raise NotFound(str(error)) from None


async def _follow(request: Request, stores: Backend, sent: str, wait: float) -> Result | str:
    """The result if it is waited for and comes in time, or else the run's id."""
    deadline = time.monotonic() + (wait or ADMISSION_SECONDS)
    letters_at = time.monotonic() + LETTERS_EVERY

    def find_letter(run_id: str) -> Letter | None:
        nonlocal letters_at
        if not letters_at <= time.monotonic() < deadline:
            return None
        letter, letters_at = stores.find_letter(run_id), time.monotonic() + LETTERS_EVERY
        return letter

    follower = Follower([sent], find_letter, stores.artifacts if wait else None)
    with suppress(Unreachable):  # the event is sent, and a 503 would have it sent again
        while True:
            for outcome in await run_in_threadpool(follower.look, stores.database):
                if isinstance(outcome, Letter):
                    raise Conflict(why_no_run(outcome))
                return outcome
            if time.monotonic() >= deadline or request.app.state.stopping.is_set():
                break
            await asyncio.sleep(follower.pause)
    # The id that was sent also finds the first run of a duplicate, so it is a safe answer.
    return follower.runs.get(sent, sent)
