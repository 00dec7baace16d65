"""One run, and the actions on it."""

from itertools import chain
from typing import Annotated
from urllib.parse import quote

from fastapi import Query
from pydantic import AwareDatetime, Field
from starlette.responses import Response, StreamingResponse

from keylane.errors import NotFound
from keylane.messages.api import Page
from keylane.messages.audit import LoggedLine, RunDetail
from keylane.messages.run_change import RunChange
from keylane.operations import actions, audit, control, debugging
from keylane.operations.dead_letters import why_no_run
from keylane.operations.standing.outcomes import WAIT_SECONDS, await_outcomes
from keylane.store.database import Database
from keylane.web.api.shapes import Strict
from keylane.web.backend import Backend
from keylane.web.routing import OPERATOR_ONLY, Router, Stores, Who
from keylane.web.tokens import Caller

router = Router(tags=["Runs"], dependencies=OPERATOR_ONLY)


class Migration(Strict):
    function: Annotated[
        str | None, Field(description="A function in migrations/, such as archive.v2.")
    ] = None


class Cancel(Strict):
    force: Annotated[bool, Field(description="Skip a workflow's handlers.")] = False


class Acting(Strict):
    seen: Annotated[
        int | None,
        Field(
            ge=0,
            description="The run's `actions` as you read it. With it the request is refused if "
            "another action has been taken since, and a reopening if a new check has passed.",
        ),
    ] = None
    stuck_since: Annotated[
        AwareDatetime | None,
        Field(description="The `at` of its `stuck` verdict. Refused if the run has moved on."),
    ] = None
    wait: Annotated[
        float, Field(ge=0, le=10, description="At most how many seconds to wait for the outcome.")
    ] = WAIT_SECONDS


Asked = Annotated[Acting, Query()]


@router.get("/runs/{run_id}")
def show_run(stores: Stores, run_id: str) -> RunDetail:
    """A run with its context, steps, effects, waits, artifacts, audit history and tracebacks."""
    try:
        with stores.database() as db:
            return audit.show_run(db, run_id)
    except NotFound:
        if letter := stores.find_letter(run_id):
            raise NotFound(why_no_run(letter)) from None
        raise


@router.get("/runs/{run_id}/logs")
def show_run_log(db: Database, run_id: str) -> Page[LoggedLine]:
    """What the run's code has logged, oldest first, in one page."""
    lines = debugging.run_log(db, run_id)
    return Page(lines, None, len(lines))


@router.get("/runs/{run_id}/artifacts/{sha256}", response_class=StreamingResponse)
def download_artifact(stores: Stores, run_id: str, sha256: str) -> Response:
    """A large value or a file that the run has stored, as an attachment."""
    with stores.database() as db:
        artifact = audit.find_artifact(db, run_id, sha256)
    pieces = stores.artifacts.stream(artifact)
    first = next(pieces)  # so that a missing artifact is refused, not sent as a broken download
    name = quote(artifact.name or f"{artifact.sha256[:12]}.json", safe="")
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{name}",
        "content-length": str(artifact.size),
    }
    return StreamingResponse(chain([first], pieces), 200, headers, "application/octet-stream")


def _act(
    stores: Backend,
    who: Caller,
    run_id: str,
    action: actions.Action,
    asked: Acting,
    function: str | None = None,
) -> RunChange:
    seen = control.Seen(asked.seen, asked.stuck_since)
    with stores.database() as db:
        change = actions.act_on_run(db, run_id, action, who.name, function, seen)
    return await_outcomes(stores.database, action, [change], asked.wait)[0]


def _add_route(action: actions.Action, description: str) -> None:
    @router.post(f"/runs/{{run_id}}/{action}", name=f"{action}_run", description=description)
    def act(stores: Stores, who: Who, run_id: str, asked: Asked) -> RunChange:
        return _act(stores, who, run_id, action, asked)


@router.post("/runs/{run_id}/cancel")
def cancel_run(
    stores: Stores, who: Who, run_id: str, asked: Asked, how: Cancel | None = None
) -> RunChange:
    """A run ends once its calls have stopped and its workflow's handlers have run."""
    return _act(stores, who, run_id, "force_cancel" if how and how.force else "cancel", asked)


_add_route("retry", "Retry a failed run, as a linked run that repeats no verified effect.")
_add_route("reopen", "Run a completed run that did not deliver again, as a linked run.")
_add_route("recheck", "Run a completed run's deliverable check again.")
_add_route("recover", "Cut off a stuck run's calls and resume it from its record. Once per run.")


@router.post("/runs/{run_id}/migrate")
def migrate_run(
    stores: Stores, who: Who, run_id: str, asked: Asked, how: Migration | None = None
) -> RunChange:
    """Let a quarantined or waiting run carry on under the new definition."""
    return _act(stores, who, run_id, "migrate", asked, how.function if how else None)


_add_route("replan", "Start a quarantined run over from its input. It keeps its ledger.")
_add_route("abort", "End a quarantined run as cancelled.")
