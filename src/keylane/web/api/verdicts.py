"""Verdicts, on Keylane's runs and on other systems'."""

from typing import Annotated, get_args

from fastapi import Query
from pydantic import AwareDatetime, Field

from keylane.messages.api import Page
from keylane.messages.verdicts import (
    Acknowledgement,
    BulkAcknowledgement,
    Counted,
    Listed,
    Verdict,
    VerdictName,
)
from keylane.operations import verdicts
from keylane.operations.clearing import acknowledging
from keylane.store.database import Database
from keylane.web.api.shapes import Paged, Strict
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Who

router = Router(tags=["Verdicts"], dependencies=OPERATOR_ONLY)

Id = Annotated[str, Field(min_length=1, max_length=1000)]


class VerdictFilter(Paged):
    verdict: Annotated[
        Listed | None,
        Field(description="A `resolved` or `continued` run is listed under that alone."),
    ] = None
    acknowledged: bool | None = None
    run_id: str | None = None


class Seen(Strict):
    workflow_id: Id
    run_id: Id
    verdict: Annotated[VerdictName, Field(description="Refused if it has changed since.")]
    reason: Annotated[str | None, Field(description="As shown. Refused if it has another.")] = None
    at: Annotated[
        AwareDatetime | None, Field(description="As shown. Refused if it was reached anew.")
    ] = None


class AllSeen(Strict):
    verdict: VerdictName
    dry_run: Annotated[bool, Field(description="Only count them.")] = False
    until: Annotated[
        AwareDatetime | None, Field(description="From the dry run. Later verdicts are left out.")
    ] = None
    at_most: Annotated[
        int | None, Field(ge=0, description="The dry run's count. Refused if there are more.")
    ] = None


@router.get("/verdicts")
def list_verdicts(db: Database, asked: Annotated[VerdictFilter, Query()]) -> Page[Verdict]:
    """Each run's verdict with its reason, safe action and evidence, newest first."""
    names = [asked.verdict] if asked.verdict else None
    listed = verdicts.Filter(names, asked.acknowledged, asked.run_id)
    found = verdicts.listed_verdicts(db, listed, asked.cursor, asked.limit + 1)
    return page_of(found, asked.limit, verdicts.cursor_of, verdicts.total_of(db, listed))


@router.get("/verdicts/counts")
def count_verdicts(db: Database) -> dict[Counted, int]:
    """How many runs have each verdict. `acknowledged`, `resolved` and `continued` are apart."""
    counts = verdicts.count_verdicts(db)
    return {name: counts[name] for name in get_args(Counted)}


@router.post("/verdicts/acknowledge")
def acknowledge_verdict(db: Database, who: Who, seen: Seen) -> Acknowledgement:
    """Say that a person has seen a verdict. That holds until the verdict changes."""
    run = seen.workflow_id, seen.run_id
    return acknowledging.acknowledge(
        db, *run, seen.verdict, who.name, reason=seen.reason, at=seen.at
    )


@router.post("/verdicts/acknowledge-all")
def acknowledge_verdicts(db: Database, who: Who, seen: AllSeen) -> BulkAcknowledgement:
    """Acknowledge every run with a verdict, of any system, or count them."""
    return acknowledging.acknowledge_listed(
        db, seen.verdict, who.name, until=seen.until, at_most=seen.at_most, dry_run=seen.dry_run
    )
