"""Checks that the project is the deployed one: a recovery reads only its connectors' topics."""

from collections.abc import Collection

from keylane.errors import UsageError
from keylane.operations.queries import rows_of
from keylane.project.model import Project
from keylane.project.renames import Names, successors
from keylane.recovery.diagnosis import Diagnosis
from keylane.recovery.topic_reader import TopicReader
from keylane.router.position_records import Topology, read_positions, topology_key
from keylane.store.database import Database
from keylane.store.renames import read_names


def require_deployed_project(
    db: Database,
    kafka: TopicReader,
    diagnosis: Diagnosis,
    project: Project,
    own: Topology,
    removed: Collection[str],
) -> None:
    """`removed`: the agents that the project is meant to lack, or to lack a connector of."""
    last = _last_topology(db, kafka, diagnosis)
    if lacking := sorted(_lacking(last, own, project, read_names(db)) - set(removed)):
        raise UsageError(
            f"The project in {kafka.settings.directory} lacks these agents of the last deployment, "
            f"or a connector of theirs: {', '.join(lacking)}. Their waiting events could be lost, "
            "so nothing was recovered. Run this in the folder that is deployed. If they were "
            "removed on purpose, name each with --removed."
        )


def _last_topology(db: Database, kafka: TopicReader, diagnosis: Diagnosis) -> Topology:
    """The routers', or else the workers', which has no connectors."""
    if not diagnosis.is_lost("positions"):
        key = topology_key(kafka.settings)
        stored = read_positions(kafka.settings, kafka.admin, [key], wait=False).get(key)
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
