"""A project without its code, for the roles that only route its events."""

from dataclasses import dataclass
from pathlib import Path

from keylane.project.code import ProjectCode
from keylane.project.conditions import Condition
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.model import Agent, Connector, Project
from keylane.project.problems import Problem
from keylane.project.schedules.fields import ScheduleSpec
from keylane.project.spec import AgentSpec
from keylane.scrubbing import declare


@dataclass(frozen=True)
class Outline:
    """It can be sent to another process, which then need not import the code."""

    directory: Path
    deployment: str
    agents: list[AgentSpec]
    connectors: list[ConnectorSpec]
    warnings: list[Problem]
    sources: dict[str, bytes]  # for the processes of its codecs, if it has any
    schedules: list[ScheduleSpec]

    def project(self) -> Project:
        """Its agents have their `spec`, and nothing else."""
        for spec in self.agents:
            declare(spec.secrets)
        agents = {spec.name: Agent(spec) for spec in self.agents}
        connectors = [Connector(c, Condition(c.when) if c.when else None) for c in self.connectors]
        code = ProjectCode(self.directory, self.sources)
        return Project(
            self.directory, self.deployment, agents, connectors, self.warnings, code, self.schedules
        )


def outline_of(project: Project) -> Outline:
    agents = [agent.spec for agent in project.agents.values()]
    connectors = [connector.spec for connector in project.connectors]
    sources = project.code.sources if any(c.decode or c.encode for c in connectors) else {}
    return Outline(
        project.directory,
        project.deployment,
        agents,
        connectors,
        project.warnings,
        sources,
        project.schedules,
    )
