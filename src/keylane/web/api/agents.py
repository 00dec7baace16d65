"""Agents, their lanes, and deployments."""

from operator import attrgetter
from typing import Annotated

from fastapi import Query

from keylane.messages.agents import AgentSummary, DeploymentSummary, LaneSummary, PauseState
from keylane.messages.api import Page
from keylane.operations import agents
from keylane.store.database import Database
from keylane.web.api.shapes import Numbered, Paged
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Who

router = Router(tags=["Agents"], dependencies=OPERATOR_ONLY)


class LaneFilter(Numbered):
    agent: str | None = None


@router.get("/agents")
def list_agents(db: Database, asked: Annotated[Paged, Query()]) -> Page[AgentSummary]:
    """The agents with their load, by name."""
    every = sorted(agents.list_agents(db), key=attrgetter("agent_name"))
    found = [each for each in every if each.agent_name > (asked.cursor or "")]
    return page_of(found, asked.limit, "agent_name", len(every))


@router.post("/agents/{agent}/pause")
def pause_agent(db: Database, who: Who, agent: str) -> PauseState:
    """Start no new run of the agent. Its events are still admitted."""
    return agents.set_paused(db, agent, True, who.name)


@router.post("/agents/{agent}/resume")
def resume_agent(db: Database, who: Who, agent: str) -> PauseState:
    """Let a paused agent's runs start again."""
    return agents.set_paused(db, agent, False, who.name)


@router.get("/lanes")
def list_lanes(db: Database, asked: Annotated[LaneFilter, Query()]) -> Page[LaneSummary]:
    """Busy keys, those with the most queued runs first."""
    found = agents.list_lanes(db, agent=asked.agent, offset=asked.cursor, limit=asked.limit + 1)
    total = agents.count_lanes(db, asked.agent)
    return page_of(found, asked.limit, lambda _: asked.cursor + asked.limit, total)


@router.get("/deployments")
def list_deployments(db: Database, asked: Annotated[Numbered, Query()]) -> Page[DeploymentSummary]:
    """The versions of the project that workers have run, newest first."""
    found = agents.list_deployments(db, offset=asked.cursor, limit=asked.limit + 1)
    total = agents.count_deployments(db)
    return page_of(found, asked.limit, lambda _: asked.cursor + asked.limit, total)
