"""Approvals, signals and unknown effects. A named token reaches only its owner's waits."""

from typing import Annotated

from fastapi import HTTPException, Path, Query
from pydantic import Field

from keylane.errors import NotFound
from keylane.messages.api import Page
from keylane.messages.waits import (
    AwaitedSignal,
    DecidedApproval,
    OpenApproval,
    ResolvedEffect,
    SentSignal,
    UnknownEffect,
)
from keylane.operations import waits
from keylane.operations.decisions import MAX_REASON_LENGTH
from keylane.store.database import Database
from keylane.web.api.shapes import IdempotencyKey, OfAgent, Paged, Strict, any_json
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, RawBody, Router, Stores, Who
from keylane.web.tokens import Caller

owners_router = Router(tags=["Waits"])
router = Router(tags=["Effects"], dependencies=OPERATOR_ONLY)

EffectId = Annotated[
    str,
    Path(
        description="The effect's `resume_token`, which is refused once that attempt is settled. "
        "Its `operation_id` does too, but only once for `not-happened`."
    ),
]
WaitToken = Annotated[
    str | None,
    Query(description="Answer only this wait. Once that is settled, the signal is refused."),
]


class OfOwner(Paged):
    owner: str | None = None


class ApprovalFilter(OfOwner, OfAgent):
    pass


class Grounds(Strict):
    reason: Annotated[
        str | None,
        Field(max_length=MAX_REASON_LENGTH, description="Kept in the audit history."),
    ] = None


@owners_router.get("/approvals")
def list_approvals(
    stores: Stores, who: Who, asked: Annotated[ApprovalFilter, Query()]
) -> Page[OpenApproval]:
    """The open approvals with their exact arguments and defaults, oldest first."""
    owner = _owner(who, asked)
    with stores.database() as db:
        found = waits.list_approvals(
            db, agent=asked.agent, owner=owner, after=asked.cursor, limit=asked.limit + 1
        )
        total = waits.count_open(db, "approval", agent=asked.agent, owner=owner)
    return page_of(found, asked.limit, "cursor", total)


@owners_router.post("/approvals/{token}/approve")
def approve(db: Database, who: Who, token: str, grounds: Grounds | None = None) -> DecidedApproval:
    """Approve the wait that the resume token names."""
    reason = grounds.reason if grounds else None
    return waits.decide_approval(db, token, True, who.name, reason, owner=who.owner)


@owners_router.post("/approvals/{token}/reject")
def reject(db: Database, who: Who, token: str, grounds: Grounds | None = None) -> DecidedApproval:
    """Reject the wait that the resume token names."""
    reason = grounds.reason if grounds else None
    return waits.decide_approval(db, token, False, who.name, reason, owner=who.owner)


@owners_router.post("/approvals/{token}/withdraw", dependencies=OPERATOR_ONLY)
def withdraw(db: Database, who: Who, token: str, grounds: Grounds | None = None) -> DecidedApproval:
    """Close an approval that blocks no run. Its call is not made, and no linked run starts."""
    reason = grounds.reason if grounds else None
    return waits.withdraw_approval(db, token, who.name, reason)


@owners_router.get("/signals")
def list_signals(
    stores: Stores, who: Who, asked: Annotated[OfOwner, Query()]
) -> Page[AwaitedSignal]:
    """The signals that runs are waiting for, oldest first."""
    owner = _owner(who, asked)
    with stores.database() as db:
        found = waits.list_signals(db, owner=owner, after=asked.cursor, limit=asked.limit + 1)
        total = waits.count_open(db, "signal", owner=owner)
    return page_of(found, asked.limit, "cursor", total)


@owners_router.post("/runs/{run_id}/signals/{name:path}", openapi_extra=any_json("Its value."))
def send_signal(
    db: Database,
    stores: Stores,
    who: Who,
    run_id: str,
    name: str,
    value: RawBody,
    resume_token: WaitToken = None,
    once: IdempotencyKey = None,
) -> SentSignal:
    """Send a run a signal. The operator's is kept until the run waits for it."""
    try:
        return waits.signal(
            db,
            stores.artifacts,
            run_id,
            name,
            value,
            who.name,
            owner=who.owner,
            token=resume_token,
            once=once,
        )
    except NotFound:
        if who.owner:  # the same whether or not the run exists
            raise NotFound(f"No such run waits for that signal from {who.owner}.") from None
        raise


@router.get("/effects")
def list_effects(db: Database, asked: Annotated[OfAgent, Query()]) -> Page[UnknownEffect]:
    """The unknown effects, oldest first."""
    found = waits.list_effects(db, agent=asked.agent, after=asked.cursor, limit=asked.limit + 1)
    return page_of(found, asked.limit, "cursor", waits.count_open(db, "effect", agent=asked.agent))


@router.post(
    "/effects/{operation_id}/happened", openapi_extra=any_json("What the tool would have returned.")
)
def effect_happened(
    db: Database,
    stores: Stores,
    who: Who,
    operation_id: EffectId,
    result: RawBody,
    context: Annotated[str | None, Query(description="The fields that it set, as JSON.")] = None,
) -> ResolvedEffect:
    """The destination shows that the effect happened, or that it stands."""
    fields = None if context is None else context.encode()
    return waits.resolve_effect(db, stores.artifacts, operation_id, True, result, who.name, fields)


@router.post("/effects/{operation_id}/not-happened")
def effect_did_not_happen(
    db: Database, stores: Stores, who: Who, operation_id: EffectId
) -> ResolvedEffect:
    """The destination shows that it did not, or was undone, so the call may be made again."""
    return waits.resolve_effect(db, stores.artifacts, operation_id, False, None, who.name)


def _owner(who: Caller, asked: OfOwner) -> str | None:
    if who.owner and asked.owner and waits.owner_name(asked.owner) != waits.owner_name(who.owner):
        raise HTTPException(403, f"This token sees only the waits of {who.owner}.")
    return who.owner or asked.owner
