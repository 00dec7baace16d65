"""Agents, their lanes, and deployments."""

from keylane.clock import SECOND
from keylane.errors import NotFound
from keylane.operations.queries import Report, from_text, moment, rows_of
from keylane.operations.runs import agent_names
from keylane.project.problems import suggestion
from keylane.store.database import Database
from keylane.store.renames import read_names


def list_agents(db: Database) -> list[Report]:
    """Those of the active deployment, or of any while there is none, and any that has runs left."""
    rows = rows_of(db, "list_agents")
    deployed = any(row.active for row in rows)
    return [
        {
            "agent_name": row.agent,
            "other_names": sorted(set(row.names) - {row.agent}),
            **{k: v for k, v in from_text(row.definition).items() if k not in ("v", "plan")},
            "max_concurrent_runs": row.slots,
            "deployment": row.deployment,
            "deployed": row.active,
            "paused": row.paused,
            "running": row.running,
            "queued": row.queued,
            "waiting": row.waiting,
            "quarantined": row.quarantined,
            "oldest_wait_seconds": _seconds(row.oldest_wait),
        }
        for row in rows
        if row.active or not deployed or row.running + row.queued + row.waiting + row.quarantined
    ]


def all_names(agent: Report) -> list[str]:
    """Those that the runs of a listed agent may bear."""
    return [agent["agent_name"], *agent["other_names"]]


def set_paused(db: Database, agent: str, paused: bool, by: str) -> Report:
    """A paused agent's events are still admitted, and the runs that have started go on."""
    known = agent_names(db)
    if {agent, *read_names(db).others(agent)}.isdisjoint(known):
        raise NotFound(f"No worker has had an agent named {agent!r}{suggestion(agent, known)}")
    rows_of(db, "pause_agent" if paused else "resume_agent", agent=agent, by=by)
    return {"agent_name": agent, "paused": paused}


def list_lanes(
    db: Database, *, agent: str | None = None, offset: int = 0, limit: int = 100
) -> list[Report]:
    """Busy keys, those with the most queued runs first."""
    return [
        {
            "agent_name": row.agent,
            "key": from_text(row.key),
            "run_id": row.run_id,
            "status": row.status,
            "waiting": row.waiting,
            "oldest_wait_seconds": _seconds(row.oldest_wait),
            "next": row.next,
        }
        for row in rows_of(db, "list_lanes", agent=agent, offset=offset, limit=limit)
    ]


def list_deployments(db: Database, *, offset: int = 0, limit: int = 100) -> list[Report]:
    return [
        {
            "deployment": row.id,
            "introduced_at": moment(row.introduced_at),
            "active": row.active,
            "workers": row.workers,
            "agents": row.agents,
            "renamed": from_text(row.renamed),
        }
        for row in rows_of(db, "list_deployments", offset=offset, limit=limit)
    ]


def _seconds(microseconds: int | None) -> float:
    return round(max(microseconds or 0, 0) / SECOND, 3)
