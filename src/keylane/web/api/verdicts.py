"""Verdicts, on Keylane's runs and on other systems'."""

from typing import Annotated, get_args

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from keylane.messages.verdicts import VerdictName
from keylane.operations import verdicts
from keylane.web.api.shapes import Listing, Paged, Strict
from keylane.web.context import OPERATOR_ONLY, Stores, Who
from keylane.web.replies import page_of, reply

router = APIRouter(tags=["Verdicts"], dependencies=OPERATOR_ONLY)

Id = Annotated[str, Field(min_length=1, max_length=1000)]


class VerdictFilter(Paged):
    verdict: VerdictName | None = None
    acknowledged: bool | None = None
    run_id: str | None = None


class Seen(Strict):
    workflow_id: Id
    run_id: Id
    verdict: Annotated[VerdictName, Field(description="Refused if it has changed since.")]


@router.get("/verdicts", response_model=Listing)
def list_verdicts(stores: Stores, asked: Annotated[VerdictFilter, Query()]) -> Response:
    """Each run's verdict with its reason, safe action and evidence, newest first."""
    with stores.database() as db:
        found = verdicts.list_verdicts(
            db,
            verdicts=[asked.verdict] if asked.verdict else None,
            acknowledged=asked.acknowledged,
            run_id=asked.run_id,
            before=asked.cursor,
            limit=asked.limit + 1,
        )
    return reply(page_of(found, asked.limit, verdicts.cursor_of))


@router.get("/verdicts/counts")
def count_verdicts(stores: Stores) -> Response:
    """How many runs have each verdict. An acknowledged one counts as `acknowledged` alone."""
    with stores.database() as db:
        counts = verdicts.count_verdicts(db)
    return reply({name: counts[name] for name in (*get_args(VerdictName), "acknowledged")})


@router.post("/verdicts/acknowledge")
def acknowledge_verdict(stores: Stores, who: Who, seen: Seen) -> Response:
    """Say that a person has seen a verdict. That holds until the verdict changes."""
    with stores.database() as db:
        return reply(
            verdicts.acknowledge(db, seen.workflow_id, seen.run_id, seen.verdict, who.name)
        )
