"""Agents, their lanes, and deployments."""

from keylane.errors import NotFound
from keylane.messages.agents import AgentSummary, DeploymentSummary, LaneSummary, PauseState
from keylane.operations.queries import as_struct, rows_of, structs_of
from keylane.operations.runs import agent_names
from keylane.operations.standing.holds import read_room, waiting_of_lane
from keylane.project.problems import suggestion
from keylane.store.database import Database
from keylane.store.renames import read_names


def list_agents(db: Database) -> list[AgentSummary]:
    """Those of the active deployment, or of any while there is none, and any that has runs left."""
    rows = rows_of(db, "list_agents")
    any_deployed = any(row.deployed for row in rows)
    return [
        as_struct(AgentSummary, row, other_names=sorted(set(row.names) - {row.agent_name}))
        for row in rows
        if row.deployed
        or not any_deployed
        or row.running + row.queued + row.waiting + row.quarantined
    ]


def lacking_workers(agents: list[AgentSummary]) -> list[AgentSummary]:
    """Those that have no worker. While others have one, only those that also have work."""
    some_alive = any(agent.workers for agent in agents)
    return [each for each in agents if not each.workers and (each.has_work or not some_alive)]


def set_paused(db: Database, agent: str, paused: bool, by: str) -> PauseState:
    """A paused agent's events are still admitted, and the runs that are under way go on."""
    known = agent_names(db)
    if {agent, *read_names(db).others(agent)}.isdisjoint(known):
        raise NotFound(f"No worker has had an agent named {agent!r}{suggestion(agent, known)}")
    rows_of(db, "pause_agent" if paused else "resume_agent", agent=agent, by=by)
    return PauseState(agent, paused)


def list_lanes(
    db: Database, *, agent: str | None = None, offset: int = 0, limit: int = 100
) -> list[LaneSummary]:
    """Busy keys, those with the most queued runs first."""
    rows = rows_of(db, "list_lanes", agent=agent, offset=offset, limit=limit)
    rooms = {name: read_room(db, name) for name in {row.agent_name for row in rows}}
    lanes = []
    for row in rows:
        why = waiting_of_lane(db, row, rooms[row.agent_name])
        told = {"waits_for": why.holds, "why_waiting": why.words, "not_before": why.until}
        lanes.append(as_struct(LaneSummary, row, **told))
    return lanes


def count_lanes(db: Database, agent: str | None = None) -> int:
    return int(rows_of(db, "count_lanes", agent=agent)[0][0])


def count_deployments(db: Database) -> int:
    return int(rows_of(db, "count_deployments")[0][0])


def list_deployments(db: Database, *, offset: int = 0, limit: int = 100) -> list[DeploymentSummary]:
    return structs_of(db, DeploymentSummary, "list_deployments", offset=offset, limit=limit)


def none_alive(db: Database) -> bool:
    """Whether there have been workers, and each has stopped or has let its lease run out."""
    return bool(rows_of(db, "none_alive")[0][0])
