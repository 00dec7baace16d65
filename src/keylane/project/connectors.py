"""Loads `connectors/`, and checks the connectors against the agents and each other."""

import graphlib
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from keylane.project.checks.signals import signal_problems
from keylane.project.code import ProjectCode
from keylane.project.conditions import Condition
from keylane.project.documents import YamlNode
from keylane.project.fields.connector_linking import link_connector
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.fields.extras import check_extras
from keylane.project.fields.topics import topic_fault
from keylane.project.model import Agent, Connector
from keylane.project.problems import Problem
from keylane.project.renames import agent_hint
from keylane.project.schedules.fields import ScheduleSpec
from keylane.project.schedules.loading import kind_of, load_schedule
from keylane.project.validation import validate

_ONLY_FOR = {
    **dict.fromkeys(("decode", "when", "event_id", "dedupe_for", "signal"), "inbound"),
    **dict.fromkeys(
        ("statuses", "value", "key", "headers", "subject", "message", "encode"), "outbound"
    ),
}

_Loaded = list[tuple[ConnectorSpec, YamlNode]]


def load_connectors(
    documents: dict[str, YamlNode],
    names: Collection[str],
    agents: dict[str, Agent],
    code: ProjectCode,
    problems: list[Problem],
) -> tuple[list[Connector], list[ScheduleSpec]]:
    loaded: _Loaded = []
    schedules: list[tuple[ScheduleSpec, YamlNode]] = []
    for file, node in documents.items():
        if (kind := kind_of(node)) == "cron":
            if schedule := load_schedule(node, problems):
                problems.extend(_unknown_agents(schedule, node, names, agents))
                schedules.append((schedule, node))
        elif kind != "kafka":  # its other fields would only add noise
            cause = "Keylane has only `type: kafka` and `type: cron` connectors"
            problems.append(Problem(node.at("type"), f"{cause} (got {kind[:60]!r})"))
        elif spec := validate(ConnectorSpec, node, problems, name=PurePosixPath(file).stem):
            problems.extend(_unknown_agents(spec, node, names, agents))
            problems.extend(_check(spec, node))
            problems.extend(signal_problems(spec, node, agents))
            problems.extend(link_connector(spec, node, code))
            problems.extend(check_extras(spec, node))
            loaded.append((spec, node))
    problems.extend(_taken_names([*loaded, *schedules]))
    problems.extend(_duplicates(loaded))
    problems.extend(_cycles(loaded))
    kafka = [Connector(spec, Condition(spec.when) if spec.when else None) for spec, _ in loaded]
    return kafka, [spec for spec, _ in schedules]


def _unknown_agents(
    spec: ConnectorSpec | ScheduleSpec,
    node: YamlNode,
    names: Collection[str],
    agents: dict[str, Agent],
) -> Iterator[Problem]:
    for index, name in enumerate(spec.agents):
        if name not in names:
            cause = f"there is no agent {name!r}{agent_hint(name, names, agents)}"
            yield Problem(node.at("agents", index), cause)


def _check(spec: ConnectorSpec, node: YamlNode) -> Iterator[Problem]:
    if fault := topic_fault(spec.config.topic):
        yield Problem(node.at("config", "topic"), fault)
    for field, mode in _ONLY_FOR.items():
        if field in spec.model_fields_set and spec.mode != mode:
            yield Problem(node.at(field), f"{field!r} is for {mode} connectors only")


def _taken_names(loaded: list[tuple[ConnectorSpec | ScheduleSpec, YamlNode]]) -> Iterator[Problem]:
    names: dict[str, YamlNode] = {}
    for spec, node in loaded:
        if names.setdefault(spec.name, node) is not node:
            cause = f"the connector name {spec.name!r} is taken by {names[spec.name].place.file}"
            yield Problem(node.at("name"), cause)


def _duplicates(loaded: _Loaded) -> Iterator[Problem]:
    routes: dict[tuple[str, str, str], YamlNode] = {}
    for spec, node in loaded:
        topic = spec.config.topic
        for index, agent in enumerate(spec.agents):
            inbound = f"signal {spec.signal.name}" if spec.signal else "inbound"
            for what in {*spec.statuses} if spec.mode == "outbound" else {inbound}:
                if first := routes.get((topic, agent, what)):
                    cause = f"{first.place.file} already connects {agent} and {topic}"
                    yield Problem(node.at("agents", index), f"{cause}; list the pair once")
                routes.setdefault((topic, agent, what), node)


def _cycles(loaded: _Loaded) -> Iterator[Problem]:
    """Finds results that come back as events for ever. A `when` on the way can end that."""
    edges: dict[tuple[str, str], YamlNode] = {}
    for spec, node in loaded:
        for name in spec.agents if spec.when is None and not spec.signal else ():
            topic, agent = f"topic {spec.config.topic}", f"agent {name}"
            edges[(topic, agent) if spec.mode == "inbound" else (agent, topic)] = node
    graph: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for source, target in edges:
        graph.add(target, source)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        cause = f"results would come back as events without end: {' -> '.join(cycle)}"
        yield Problem(edges[cycle[-2], cycle[-1]].at("config", "topic"), cause)
