"""Agents, their lanes, and deployments."""

from operator import itemgetter
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from keylane.operations import agents
from keylane.web.api.shapes import Listing, Numbered, Paged
from keylane.web.context import OPERATOR_ONLY, Stores, Who
from keylane.web.replies import page_of, reply

router = APIRouter(tags=["Agents"], dependencies=OPERATOR_ONLY)


class LaneFilter(Numbered):
    agent: str | None = None


@router.get("/agents", response_model=Listing)
def list_agents(stores: Stores, asked: Annotated[Paged, Query()]) -> Response:
    """The agents with their load, by name."""
    name_of = itemgetter("agent_name")
    with stores.database() as db:
        found = [each for each in agents.list_agents(db) if name_of(each) > (asked.cursor or "")]
    return reply(page_of(sorted(found, key=name_of), asked.limit, name_of))


@router.post("/agents/{agent}/pause")
def pause_agent(stores: Stores, who: Who, agent: str) -> Response:
    """Start no new run of the agent. Its events are still admitted."""
    with stores.database() as db:
        return reply(agents.set_paused(db, agent, True, who.name))


@router.post("/agents/{agent}/resume")
def resume_agent(stores: Stores, who: Who, agent: str) -> Response:
    """Let a paused agent's runs start again."""
    with stores.database() as db:
        return reply(agents.set_paused(db, agent, False, who.name))


@router.get("/lanes", response_model=Listing)
def list_lanes(stores: Stores, asked: Annotated[LaneFilter, Query()]) -> Response:
    """Busy keys, those with the most queued runs first."""
    with stores.database() as db:
        found = agents.list_lanes(db, agent=asked.agent, offset=asked.cursor, limit=asked.limit + 1)
    return reply(page_of(found, asked.limit, lambda _: asked.cursor + asked.limit))


@router.get("/deployments", response_model=Listing)
def list_deployments(stores: Stores, asked: Annotated[Numbered, Query()]) -> Response:
    """The versions of the project that workers have run, newest first."""
    with stores.database() as db:
        found = agents.list_deployments(db, offset=asked.cursor, limit=asked.limit + 1)
    return reply(page_of(found, asked.limit, lambda _: asked.cursor + asked.limit))
