"""Verdicts, on Keylane's runs and on other systems'."""

from typing import Annotated, Literal, get_args

from fastapi import Query
from pydantic import Field

from keylane.messages.api import Page
from keylane.messages.verdicts import Acknowledgement, Verdict, VerdictName
from keylane.operations import verdicts
from keylane.operations.clearing import acknowledging
from keylane.store.database import Database
from keylane.web.api.shapes import Paged, Strict
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Who

router = Router(tags=["Verdicts"], dependencies=OPERATOR_ONLY)

Counted = Literal[VerdictName, "acknowledged"]
Id = Annotated[str, Field(min_length=1, max_length=1000)]


class VerdictFilter(Paged):
    verdict: VerdictName | None = None
    acknowledged: bool | None = None
    run_id: str | None = None


class Seen(Strict):
    workflow_id: Id
    run_id: Id
    verdict: Annotated[VerdictName, Field(description="Refused if it has changed since.")]


@router.get("/verdicts")
def list_verdicts(db: Database, asked: Annotated[VerdictFilter, Query()]) -> Page[Verdict]:
    """Each run's verdict with its reason, safe action and evidence, newest first."""
    found = verdicts.list_verdicts(
        db,
        verdicts=[asked.verdict] if asked.verdict else None,
        acknowledged=asked.acknowledged,
        run_id=asked.run_id,
        before=asked.cursor,
        limit=asked.limit + 1,
    )
    return page_of(found, asked.limit, verdicts.cursor_of)


@router.get("/verdicts/counts")
def count_verdicts(db: Database) -> dict[Counted, int]:
    """How many runs have each verdict. An acknowledged one counts as `acknowledged` alone."""
    counts = verdicts.count_verdicts(db)
    return {name: counts[name] for name in get_args(Counted)}


@router.post("/verdicts/acknowledge")
def acknowledge_verdict(db: Database, who: Who, seen: Seen) -> Acknowledgement:
    """Say that a person has seen a verdict. That holds until the verdict changes."""
    return acknowledging.acknowledge(db, seen.workflow_id, seen.run_id, seen.verdict, who.name)
