"""The agents that a workflow names in `run.agent` and `run.start`."""

from collections.abc import Collection, Iterator

from keylane.project.model import Agent
from keylane.project.problems import Problem, suggestion


def child_warnings(agents: Collection[Agent]) -> Iterator[Problem]:
    known = [name for agent in agents for name in (agent.name, *agent.spec.renamed_from)]
    for agent in agents:
        for place, method, name in agent.workflow_code.children if agent.workflow_code else ():
            if name not in known:
                hint = suggestion(name, (each.name for each in agents))
                cause = f"this run.{method} will fail: no agent is named {name[:100]!r}{hint}"
                yield Problem(place, cause)
