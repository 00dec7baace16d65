"""Submitting an event, and waiting for its result."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from msgspec import Raw, structs
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from keylane import clock
from keylane.errors import Conflict, NotFound, Unreachable, UsageError
from keylane.ids import first_id_at
from keylane.journal.entries import Artifact
from keylane.messages.dead_letters import Letter
from keylane.messages.results import Result
from keylane.messages.runs import NoResult, RunRef
from keylane.messages.traces import TRACE_HEADERS
from keylane.operations.dead_letters import why_no_run
from keylane.operations.erasure.ends import erased_ends
from keylane.operations.events import MAX_EVENT_ID_LENGTH
from keylane.operations.following import Follower
from keylane.operations.recipients import recipients
from keylane.operations.runs import find, no_such_run, resolve_ids, unadmitted_child
from keylane.tracing.incoming import MAX_HEADER_LENGTH
from keylane.web.api.shapes import any_json
from keylane.web.backend import Backend
from keylane.web.replies import reply
from keylane.web.routing import OPERATOR_ONLY, Stores, Who, json_response
from keylane.web.senders import new_id_for, own_event_id, was_made_for
from keylane.web.tokens import Caller

router = APIRouter(tags=["Events"], dependencies=OPERATOR_ONLY)

ADMISSION_SECONDS = 10
LETTERS_EVERY = 1.0  # seconds between looks for an event among the dead letters

Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the result.")]


@router.post(
    "/agents/{agent}/events",
    status_code=202,
    openapi_extra=any_json("The event.", required=True),
    responses={200: json_response(Result), 202: json_response(RunRef)},
)
async def submit_event(
    request: Request,
    stores: Stores,
    who: Who,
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
    wait: Wait = 0,
) -> Response:
    """Send an event to an agent. Answers 202 with its run id, or 200 with its result."""
    await run_in_threadpool(_require_agent, stores, agent)
    sender = await run_in_threadpool(stores.sender)
    request.state.body_limit = sender.event_limit
    event_id = key and key.encode("latin-1").decode(errors="backslashreplace")
    body, headers = await request.body(), _trace_headers(request)
    if event_id and who.sender:
        event_id = own_event_id(who.sender, event_id)
    sent = new_id_for(stores.settings.environment, who.name)
    await run_in_threadpool(sender.send, agent, body, event_id, headers, sent, who.sender)
    if not (key or wait):
        return reply(RunRef(sent, agent), 202)
    follower = _follower(stores, who, sent, wait or ADMISSION_SECONDS, results=bool(wait))
    with suppress(Unreachable):  # the event is sent, and a 503 would have it sent again
        if result := await _follow(request, stores, follower, wait or ADMISSION_SECONDS):
            return reply(result)
    # The id that was sent also finds the first run of a duplicate, so it is a safe answer.
    return reply(RunRef(follower.runs.get(sent, sent), agent), 202)


@router.get(
    "/runs/{run_id}/result", responses={200: json_response(Result), 202: json_response(NoResult)}
)
async def show_result(
    request: Request, stores: Stores, who: Who, run_id: str, wait: Wait = 0
) -> Response:
    """A run's result, with its whole output. Answers 202 if the run has not ended in time."""
    await run_in_threadpool(_require_run, stores, who, run_id)
    follower = _follower(stores, who, run_id, wait, results=True)
    follower.seek_erased = True
    if result := await _follow(request, stores, follower, wait):
        return reply(await run_in_threadpool(_whole, stores, result))
    return reply(NoResult(run_id), 202)


def _require_run(stores: Backend, who: Caller, run_id: str) -> None:
    """Unless it may be on its way: this API made its id, and nothing of that age has expired."""
    settings = stores.settings
    with stores.database() as db:
        if resolve_ids(db, [run_id]):
            return
        if not run_id.isprintable():
            raise no_such_run(run_id)
        if unadmitted_child(db, run_id) or erased_ends(db, [run_id]):
            return
    if letter := stores.find_letter(run_id):
        raise Conflict(why_no_run(letter))
    kept = min(settings.retention_days, settings.dead_letter_days) * 86400 * clock.SECOND
    if not was_made_for(run_id, settings.environment, who.name):
        raise no_such_run(run_id)
    if run_id < first_id_at(int(clock.now() - kept)):
        raise NotFound(f"The run {run_id} is older than the retention, and is no longer kept.")


def _whole(stores: Backend, result: Result) -> Result:
    if not Artifact.parse(result.output):
        return result
    with stores.database() as db:
        ended = find(db, result.run_id).record.ended
    if not (ended and ended.output.artifact):  # a file stays a reference
        return result
    return structs.replace(result, output=Raw(stores.artifacts.read_bytes(ended.output.artifact)))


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


def _follower(stores: Backend, who: Caller, sent: str, wait: float, results: bool) -> Follower:
    deadline, letters_at = time.monotonic() + wait, time.monotonic() + LETTERS_EVERY

    def find_letter(run_id: str) -> Letter | None:
        nonlocal letters_at
        if not letters_at <= time.monotonic() < deadline:
            return None
        letter, letters_at = stores.find_letter(run_id), time.monotonic() + LETTERS_EVERY
        return letter

    def may_read(run_id: str) -> bool:
        return not who.sender or was_made_for(run_id, stores.settings.environment, who.sender)

    return Follower([sent], find_letter, stores.artifacts if results else None, may_read)


async def _follow(
    request: Request, stores: Backend, follower: Follower, wait: float
) -> Result | None:
    """None if no result is waited for, or none comes in time."""
    deadline = time.monotonic() + wait
    while True:
        for outcome in await run_in_threadpool(follower.look, stores.database):
            if isinstance(outcome, Letter):
                raise Conflict(why_no_run(outcome))
            return outcome if isinstance(outcome, Result) else None
        left = deadline - time.monotonic()
        if left <= 0 or request.app.state.stopping.is_set() or await request.is_disconnected():
            return None
        await asyncio.sleep(min(follower.pause, left))
