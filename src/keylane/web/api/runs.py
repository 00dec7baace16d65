"""Runs, and the actions on them."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, Field
from starlette.responses import Response, StreamingResponse

from keylane.clock import from_datetime
from keylane.errors import NotFound
from keylane.operations import audit, control, runs
from keylane.operations.endings import act_on_runs
from keylane.operations.queries import Report
from keylane.store.database import Database
from keylane.web.api.shapes import MAX_ITEMS, Listing, OfAgent, Strict
from keylane.web.backend import Backend
from keylane.web.context import OPERATOR_ONLY, Stores, Who
from keylane.web.replies import page_of, reply

router = APIRouter(tags=["Runs"], dependencies=OPERATOR_ONLY)


class RunFilter(OfAgent):
    status: runs.ListedStatus | None = None
    key: str | None = None


class Migration(Strict):
    function: Annotated[
        str | None, Field(description="A function in migrations/, such as archive.v2.")
    ] = None


class Since(Strict):
    since: AwareDatetime


@router.get("/runs", response_model=Listing)
def list_runs(stores: Stores, asked: Annotated[RunFilter, Query()]) -> Response:
    """Newest first."""
    filters = asked.model_dump(include={"agent", "status", "key"})
    with stores.database() as db:
        found = runs.list_runs(db, **filters, before=asked.cursor, limit=asked.limit + 1)
    return reply(page_of(found, asked.limit, itemgetter("run_id")))


@router.get("/runs/{run_id}")
def show_run(stores: Stores, run_id: str) -> Response:
    """A run with its context, steps, effects, waits, artifacts and audit history."""
    try:
        with stores.database() as db:
            return reply(audit.show_run(db, run_id))
    except NotFound as error:
        raise NotFound(stores.set_aside_event(run_id) or str(error)) from None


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


@router.post("/runs/{run_id}/cancel")
def cancel_run(stores: Stores, who: Who, run_id: str) -> Response:
    """A run that is executing ends once its calls have stopped."""
    return _act(stores, run_id, lambda db: control.cancel(db, run_id, who.name))


@router.post("/runs/{run_id}/retry")
def retry_run(stores: Stores, who: Who, run_id: str) -> Response:
    """Retry a failed run, as a linked run that repeats no verified effect."""
    return _act(stores, run_id, lambda db: control.retry(db, run_id, who.name))


@router.post("/runs/{run_id}/reopen")
def reopen_run(stores: Stores, who: Who, run_id: str) -> Response:
    """Run a completed run that did not deliver again, as a linked run."""
    return _act(stores, run_id, lambda db: control.reopen(db, run_id, who.name))


@router.post("/runs/{run_id}/recheck")
def recheck_run(stores: Stores, who: Who, run_id: str) -> Response:
    """Run a completed run's deliverable check again."""
    return _act(stores, run_id, lambda db: control.recheck(db, run_id, who.name))


@router.post("/runs/{run_id}/recover")
def recover_run(stores: Stores, who: Who, run_id: str) -> Response:
    """Cut off a stuck run's calls and resume it from its record. Once per run."""
    return _act(stores, run_id, lambda db: control.recover(db, run_id, who.name))


@router.post("/runs/{run_id}/migrate")
def migrate_run(stores: Stores, who: Who, run_id: str, how: Migration | None = None) -> Response:
    """Let a quarantined run carry on under the new definition."""
    function = how.function if how else None
    return _act(
        stores,
        run_id,
        lambda db: control.decide_quarantine(db, run_id, "migrate", who.name, function),
    )


@router.post("/runs/{run_id}/replan")
def replan_run(stores: Stores, who: Who, run_id: str) -> Response:
    """Start a quarantined run over from its input. It keeps its ledger."""
    return _act(
        stores, run_id, lambda db: control.decide_quarantine(db, run_id, "replan", who.name)
    )


@router.post("/runs/{run_id}/abort")
def abort_run(stores: Stores, who: Who, run_id: str) -> Response:
    """End a quarantined run as cancelled."""
    return _act(stores, run_id, lambda db: control.decide_quarantine(db, run_id, "abort", who.name))


@router.get("/quarantined", response_model=Listing)
def list_quarantined(stores: Stores, asked: Annotated[OfAgent, Query()]) -> Response:
    """Quarantined runs with what changed, newest first."""
    with stores.database() as db:
        found = control.list_quarantined(
            db, agent=asked.agent, before=asked.cursor, limit=asked.limit + 1
        )
    return reply(page_of(found, asked.limit, itemgetter("run_id")))


@router.post("/agents/{agent}/quarantined/{choice}")
def decide_quarantined(
    stores: Stores,
    who: Who,
    agent: str,
    choice: Literal["migrate", "replan", "abort"],
    how: Migration | None = None,
) -> Response:
    """Decide up to 1,000 of an agent's quarantined runs. `more` says that others are left."""
    function = how.function if how and choice == "migrate" else None
    with stores.database() as db:
        found = control.list_quarantined(db, agent=agent, limit=MAX_ITEMS + 1)
        return _act_on_each(
            db,
            sorted(run["run_id"] for run in found),
            lambda run_id: control.decide_quarantine(db, run_id, choice, who.name, function),
        )


@router.post("/agents/{agent}/retry")
def retry_failed(stores: Stores, who: Who, agent: str, asked: Since) -> Response:
    """Retry up to 1,000 runs that have failed since a time. `more` says that others are left."""
    with stores.database() as db:
        failed = control.failed_since(db, agent, from_datetime(asked.since), MAX_ITEMS + 1)
        return _act_on_each(db, failed, lambda run_id: control.retry(db, run_id, who.name))


def _act(stores: Backend, run_id: str, action: Callable[[Database], Report]) -> Response:
    with stores.database() as db:
        done, refusals = act_on_runs(db, [run_id], lambda _: action(db))
    if refusals:
        raise refusals[0][1]
    return reply(done[0])


def _act_on_each(db: Database, run_ids: Sequence[str], action: Callable[[str], Report]) -> Response:
    done, refusals = act_on_runs(db, run_ids[:MAX_ITEMS], action)
    refused = [{"run_id": run_id, "error": str(error)} for run_id, error in refusals]
    return reply({"items": done, "refused": refused, "more": len(run_ids) > MAX_ITEMS})
