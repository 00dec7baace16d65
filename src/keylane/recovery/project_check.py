"""A recovery reads the sources for its project's connectors, so it must not lack any."""

from collections.abc import Collection

from keylane.errors import UsageError
from keylane.operations.queries import rows_of
from keylane.project.model import Project
from keylane.project.renames import Names, successors
from keylane.recovery.diagnosis import Diagnosis
from keylane.router.position_records import Topology, read_positions, topology_key
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.renames import read_names
from keylane.streams import clients


def require_deployed_project(
    settings: Settings,
    db: Database,
    diagnosis: Diagnosis,
    project: Project,
    own: Topology,
    removed: Collection[str],
) -> None:
    """`removed`: the agents that the project is meant to lack, or to lack a connector of."""
    last = _last_topology(settings, db, diagnosis)
    if lacking := sorted(_lacking(last, own, project, read_names(db)) - set(removed)):
        raise UsageError(
            f"The project in {settings.directory} lacks these agents of the last deployment, or a "
            f"connector of theirs: {', '.join(lacking)}. Their waiting events could be lost, so "
            "nothing was recovered. Run this in the folder that is deployed. If they were removed "
            "on purpose, name each with --removed."
        )


def _last_topology(settings: Settings, db: Database, diagnosis: Diagnosis) -> Topology:
    """The routers', or else the workers', which has no connectors."""
    if not diagnosis.is_lost("positions"):
        key = topology_key(settings)
        stored = read_positions(settings, clients.admin(settings), [key], wait=False).get(key)
        if stored and stored.topology:
            return stored.topology
    return Topology([row.agent for row in rows_of(db, "current_agents") if row.current], [])


def _lacking(last: Topology, own: Topology, project: Project, names: Names) -> set[str]:
    present = {name: agent.name for name, agent in names.agents(project).items()}
    present |= successors(project.agents)
    connected = {(each.role, each.topic, each.agent) for each in own.connections}
    return {agent for agent in last.agents if agent not in present} | {
        each.agent
        for each in last.connections
        if (each.role, each.topic, present.get(each.agent)) not in connected
    }
