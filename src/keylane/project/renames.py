"""`renamed_from`: the names that one agent has had.

Lanes and sessions are named after an agent's original name, whatever it is called now. So every
deployment finds the same ones, including one from before the rename. The environment remembers
each rename, the routers in Kafka and the workers in PostgreSQL, so a project need not.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from keylane.errors import UsageError
from keylane.project.model import Agent, Project
from keylane.project.problems import suggestion


@dataclass(frozen=True)
class Names:
    originals: Mapping[str, str] = field(default_factory=dict)  # of each name that is in a rename

    def original(self, name: str) -> str:
        return self.originals.get(name, name)

    def others(self, name: str) -> list[str]:
        """The agent's other names, earlier or later."""
        own = self.original(name)
        return sorted(
            each for each, first in self.originals.items() if first == own and each != name
        )

    def agents(self, project: Project) -> dict[str, Agent]:
        """The project's agents, by every name that they have had."""
        agents = project.agents
        return {other: agents[name] for name in agents for other in self.others(name)} | agents

    def after(self, project: Project, deployed: Sequence[Collection[str]]) -> "Names":
        """With the project's renames. `deployed`: earlier deployments' agents, the latest first."""
        originals = dict(self.originals)
        for name, agent in project.agents.items():
            if earlier := agent.spec.renamed_from:
                # Of several, the one under which this environment has kept the agent's state.
                known = (
                    each
                    for names in (self.originals, *deployed)
                    for each in earlier
                    if each in names
                )
                original = self.original(next(known, earlier[0]))
                originals |= dict.fromkeys((name, *earlier), original)
        names = Names(originals)
        if pair := names._same_agent(project.agents):
            raise UsageError(
                f"In this environment {pair[0]} and {pair[1]} are names of one agent, which was "
                "renamed. They would share its lanes and sessions. Give the new agent another name."
            )
        for agents in deployed[:1]:  # all that a router knows, and a worker must decide alike
            if (pair := names._same_agent(agents)) and not self._same_agent(pair):
                raise UsageError(
                    f"`renamed_from` would make one agent of {pair[0]} and {pair[1]}, but they "
                    "were deployed side by side, each with its own lanes and sessions. Remove it."
                )
        return names

    def _same_agent(self, agents: Collection[str]) -> tuple[str, str] | None:
        """Two of these names that have one original, if there are any."""
        seen: dict[str, str] = {}
        for name in sorted(agents):
            if (first := seen.setdefault(self.original(name), name)) != name:
                return first, name
        return None


def successors(agents: Mapping[str, Agent]) -> dict[str, str]:
    """For each name in a `renamed_from`, the agent's present name."""
    return {old: name for name, agent in agents.items() for old in agent.spec.renamed_from}


def agent_hint(name: str, names: Collection[str], agents: Mapping[str, Agent]) -> str:
    """The end of a message about a name that no agent has."""
    if successor := successors(agents).get(name):
        return f"; it was renamed to {successor!r}, so use that name"
    return suggestion(name, names)
