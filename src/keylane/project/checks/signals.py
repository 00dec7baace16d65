"""What is wrong with a connector's `signal`, taken together with its agents and its topic."""

from collections.abc import Iterable, Iterator, Mapping

from keylane.project.documents import YamlNode
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.model import Agent
from keylane.project.problems import Problem, suggestion


def signal_problems(
    spec: ConnectorSpec, node: YamlNode, agents: Mapping[str, Agent]
) -> Iterator[Problem]:
    for index, name in enumerate(spec.agents if spec.signal else ()):
        if (agent := agents.get(name)) and not agent.spec.concurrency:
            cause = (
                f"{name} has no concurrency key, so none of its runs holds the key of a signal; "
                "give it `concurrency: {key: ...}`"
            )
            yield Problem(node.at("agents", index), cause)


def signal_warnings(
    spec: ConnectorSpec, node: YamlNode, agents: Mapping[str, Agent], every: Iterable[ConnectorSpec]
) -> Iterator[Problem]:
    for name in spec.agents if spec.signal else ():
        if spec.signal and (cause := _never_awaited(agents[name], spec.signal.name)):
            yield Problem(node.at("signal", "name"), cause)
    for other in every if spec.mode == "inbound" and spec.when is None else ():
        same_topic = other.mode == "inbound" and other.config.topic == spec.config.topic
        if other is not spec and same_topic and (both := {*spec.agents} & {*other.agents}):
            what = f"the signal {spec.signal.name!r}" if spec.signal else "a run"
            cause = (
                f"the connector {other.name} reads this topic for {min(both)} too, and each of "
                f"its records also becomes {what} here; add a `when`"
            )
            yield Problem(node.at("config", "topic"), cause)


def _never_awaited(agent: Agent, name: str) -> str | None:
    workflows = [each.workflow_code for each in agent.with_members() if each.workflow_code]
    awaited = {each for code in workflows for each in code.signals}
    if name in awaited or None in awaited:
        return None
    cause = f"{agent.name} never waits for the signal {name!r}, so each would become a dead letter"
    if not workflows:
        return f"{cause}; only a workflow can, with run.signal"
    return cause + suggestion(name, [each for each in awaited if each])
