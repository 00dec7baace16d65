"""Approvals, signals and unknown effects. A named token reaches its owner's of the first two."""

from operator import itemgetter
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import Field
from starlette.responses import Response

from keylane.errors import NotFound
from keylane.operations import waits
from keylane.web.api.shapes import Listing, OfAgent, Paged, Strict, any_json
from keylane.web.backend import Backend
from keylane.web.context import OPERATOR_ONLY, RawBody, Stores, Who
from keylane.web.replies import page_of, reply
from keylane.web.tokens import Caller

owners_router = APIRouter(tags=["Waits"])
router = APIRouter(tags=["Effects"], dependencies=OPERATOR_ONLY)

token_of = itemgetter("resume_token")


class OfOwner(Paged):
    owner: str | None = None


class ApprovalFilter(OfOwner, OfAgent):
    pass


class Grounds(Strict):
    reason: Annotated[
        str | None,
        Field(max_length=waits.MAX_REASON_LENGTH, description="Kept in the audit history."),
    ] = None


@owners_router.get("/approvals", response_model=Listing)
def list_approvals(stores: Stores, who: Who, asked: Annotated[ApprovalFilter, Query()]) -> Response:
    """The open approvals with their exact arguments, oldest first."""
    owner = _owner(who, asked)
    with stores.database() as db:
        found = waits.list_approvals(
            db, agent=asked.agent, owner=owner, after=asked.cursor, limit=asked.limit + 1
        )
    return reply(page_of(found, asked.limit, token_of))


@owners_router.post("/approvals/{token}/approve")
def approve(stores: Stores, who: Who, token: str, grounds: Grounds | None = None) -> Response:
    """Approve the wait that the resume token names."""
    return _decide(stores, who, token, True, grounds)


@owners_router.post("/approvals/{token}/reject")
def reject(stores: Stores, who: Who, token: str, grounds: Grounds | None = None) -> Response:
    """Reject the wait that the resume token names."""
    return _decide(stores, who, token, False, grounds)


@owners_router.get("/signals", response_model=Listing)
def list_signals(stores: Stores, who: Who, asked: Annotated[OfOwner, Query()]) -> Response:
    """The signals that runs are waiting for, oldest first."""
    owner = _owner(who, asked)
    with stores.database() as db:
        found = waits.list_signals(db, owner=owner, after=asked.cursor, limit=asked.limit + 1)
    return reply(page_of(found, asked.limit, token_of))


@owners_router.post("/runs/{run_id}/signals/{name:path}", openapi_extra=any_json("Its value."))
def send_signal(stores: Stores, who: Who, run_id: str, name: str, value: RawBody) -> Response:
    """Send a run a signal. The operator's is kept until the run waits for it."""
    with stores.database() as db:
        try:
            sent = waits.signal(
                db, stores.artifacts, run_id, name, value, who.name, owner=who.owner
            )
        except NotFound:
            if who.owner:  # the same whether or not the run exists
                raise NotFound(f"No such run waits for that signal from {who.owner}.") from None
            raise
    return reply(sent)


@router.get("/effects", response_model=Listing)
def list_effects(stores: Stores, asked: Annotated[OfAgent, Query()]) -> Response:
    """The unknown effects, oldest first."""
    with stores.database() as db:
        found = waits.list_effects(db, agent=asked.agent, after=asked.cursor, limit=asked.limit + 1)
    return reply(page_of(found, asked.limit, token_of))


@router.post(
    "/effects/{operation_id}/happened",
    openapi_extra=any_json("What the tool would have returned."),
)
def effect_happened(stores: Stores, who: Who, operation_id: str, result: RawBody) -> Response:
    """The destination shows that the effect happened."""
    with stores.database() as db:
        return reply(
            waits.resolve_effect(db, stores.artifacts, operation_id, True, result, who.name)
        )


@router.post("/effects/{operation_id}/not-happened")
def effect_did_not_happen(stores: Stores, who: Who, operation_id: str) -> Response:
    """The destination shows that it did not, so the call may be made again."""
    with stores.database() as db:
        return reply(
            waits.resolve_effect(db, stores.artifacts, operation_id, False, None, who.name)
        )


def _owner(who: Caller, asked: OfOwner) -> str | None:
    if who.owner and asked.owner and waits.owner_name(asked.owner) != waits.owner_name(who.owner):
        raise HTTPException(403, f"This token sees only the waits of {who.owner}.")
    return who.owner or asked.owner


def _decide(
    stores: Backend, who: Caller, token: str, approved: bool, grounds: Grounds | None
) -> Response:
    reason = grounds.reason if grounds else None
    with stores.database() as db:
        return reply(waits.decide_approval(db, token, approved, who.name, reason, owner=who.owner))
