"""Turns a project folder into a `Project`, or into a list of everything that is wrong with it."""

import functools
import graphlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from keylane.errors import UsageError
from keylane.project.checks.children import child_warnings
from keylane.project.checks.signals import signal_warnings
from keylane.project.checks.state import state_problems
from keylane.project.checks.triggers import trigger_warnings
from keylane.project.code import ProjectCode
from keylane.project.connectors import load_connectors
from keylane.project.documents import YamlNode, overlay, read_document
from keylane.project.fields.change_events import change_event_warnings
from keylane.project.lifespan import link_lifespan
from keylane.project.linking import Linker, check_server_rules
from keylane.project.lint import connector_warnings, left_out_members, warnings_for
from keylane.project.model import Agent, Project
from keylane.project.problems import InvalidProject, LoadError, Place, Problem
from keylane.project.renames import agent_hint
from keylane.project.schedules.loading import kind_of
from keylane.project.sources import Snapshot, read_snapshot
from keylane.project.spec import AgentSpec
from keylane.project.validation import validate
from keylane.scrubbing import declare

_IDENTITY = ("name", "description", "renamed_from")

# By field: why an agent could not run, where that takes knowledge from above this layer.
Objections = Mapping[str, Callable[[Agent], str | None]]


def load_project(
    directory: str | os.PathLike[str],
    snapshot: Snapshot | None = None,
    objections: Objections | None = None,
) -> Project:
    """Raises one `UsageError` that lists every problem as `file:line: cause`.

    With a `snapshot`, the project is what the folder held then.
    """
    root = Path(directory).resolve()
    had_agents = snapshot and any(file.startswith("agents/") for file in snapshot.sources)
    if not had_agents and not os.path.isdir(root / "agents"):
        cause = "has no agents/ folder" if os.path.isdir(root) else "is not a folder"
        raise UsageError(f"{root} {cause}. Name a project, or make one with `keylane init DIR`.")
    return _Loader(root, snapshot or read_snapshot(root)).project(objections or {})


class _Loader:
    def __init__(self, directory: Path, snapshot: Snapshot) -> None:
        self.directory = directory
        self.problems = list(snapshot.problems)
        self.sources = snapshot.sources
        self.deployment = snapshot.deployment
        self.code = ProjectCode(directory, self.sources)
        self.agents: dict[str, Agent] = {}
        self.nodes: dict[str, YamlNode] = {}
        self.layers: dict[str, list[YamlNode]] = {}  # each agent's defaults, and then its file
        self.names: set[str] = set()  # of broken agents too: naming one is not a second problem

    def project(self, objections: Objections) -> Project:
        self.code.activate()
        link_lifespan(self.code, self.problems)
        self._load_agents()
        self._link_members()
        check_server_rules(self.agents, self.nodes, self.problems)
        self._check_objections(objections)
        self._check_renames()
        self._check_scopes()
        self._check_orphans()
        documents = self._documents("connectors")
        connectors, schedules = load_connectors(
            documents, self.names, self.agents, self.code, self.problems
        )
        if not self.agents and not self.problems:
            raise UsageError(f"{self.directory / 'agents'} holds no agent. Add one as NAME.yaml.")
        if self.problems:
            raise InvalidProject(self.problems)
        warnings = {
            warning
            for name, agent in self.agents.items()
            for warning in warnings_for(agent, self.nodes[name], self.code)
        }
        for name, agent in self.agents.items():
            warnings.update(left_out_members(agent, self.layers[name]) if agent.members else ())
        warnings.update(child_warnings(self.agents.values()))
        rules = {name: agent.spec.concurrency for name, agent in self.agents.items()}
        keys = {name: rule.key for name, rule in rules.items() if rule}
        of_kafka = (node for node in documents.values() if kind_of(node) == "kafka")
        for connector, node in zip(connectors, of_kafka, strict=True):
            warnings.update(change_event_warnings(connector.spec, node, keys))
            warnings.update(connector_warnings(connector.spec, node))
            specs = (each.spec for each in connectors)
            warnings.update(signal_warnings(connector.spec, node, self.agents, specs))
        warnings.update(trigger_warnings(self.code, self.agents))
        return Project(
            self.directory,
            self.deployment,
            self.agents,
            connectors,
            sorted(warnings),
            self.code,
            schedules,
        )

    def _report(self, place: Place, cause: str) -> None:
        self.problems.append(Problem(place, cause))

    def _documents(self, folder: str) -> dict[str, YamlNode]:
        documents = {}
        for file, content in self.sources.items():
            if file.startswith(f"{folder}/") and not file.endswith(".py"):
                try:
                    documents[file] = read_document(file, content)
                except LoadError as error:
                    self.problems.append(error.problem(Place(file)))
                    if folder == "agents":
                        self.names.add(PurePosixPath(file).stem)
        return documents

    def _load_agents(self) -> None:
        documents = {PurePosixPath(file): node for file, node in self._documents("agents").items()}
        defaults: dict[PurePosixPath, YamlNode] = {}
        for path, node in documents.items():
            if path.stem == "_defaults":
                if first := defaults.get(path.parent):
                    cause = f"{first.place.file} already holds this folder's defaults"
                    self._report(node.place, cause)
                defaults[path.parent] = self._defaults(node)
        for path, node in documents.items():
            if path.stem != "_defaults":
                layers = [defaults[each] for each in reversed(path.parents) if each in defaults]
                self._load_agent([*layers, node], path.stem)

    def _defaults(self, node: YamlNode) -> YamlNode:
        assert isinstance(node.value, dict)
        for field in node.value.keys() & _IDENTITY:
            cause = f"{field!r} belongs in each agent's own file, not in the defaults"
            self._report(node.at(field), cause)
        shared = YamlNode({k: v for k, v in node.value.items() if k not in _IDENTITY}, node.place)
        validate(AgentSpec, shared, self.problems, partial=True)
        return shared

    def _load_agent(self, layers: list[YamlNode], stem: str) -> None:
        node = functools.reduce(overlay, layers)
        spec = validate(AgentSpec, node, self.problems)
        if spec is None:
            self.names.add(str(node.plain().get("name") or stem))
            return
        declare(spec.secrets)
        if spec.name in self.agents:
            cause = f"the name {spec.name!r} is taken by {self.nodes[spec.name].at('name')}"
            self._report(node.at("name"), cause)
        agent = Linker(spec, node, self.code, self.sources, self.problems).link()
        self.names.add(spec.name)
        self.agents.setdefault(spec.name, agent)
        self.nodes.setdefault(spec.name, node)
        self.layers.setdefault(spec.name, layers)

    def _link_members(self) -> None:
        sequences = {n: a for n, a in self.agents.items() if a.spec.type == "sequential"}
        for name, agent in sequences.items():
            for index, member in enumerate(agent.spec.agents):
                place = self.nodes[name].at("agents", index)
                if member not in self.names:
                    hint = agent_hint(member, self.names, self.agents)
                    self._report(place, f"there is no agent {member!r}{hint}")
                elif member in self.agents:
                    agent.members.append(self.agents[member])
        for name, agent in self.agents.items():
            self.problems += state_problems(agent, self.nodes[name])
        try:
            graphlib.TopologicalSorter({n: a.spec.agents for n, a in sequences.items()}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            cause = f"a sequence cannot contain itself: {' -> '.join(cycle)}"
            self._report(self.nodes[cycle[0]].at("agents"), cause)

    def _check_objections(self, objections: Objections) -> None:
        for field, objection in () if self.problems else objections.items():
            for name, agent in self.agents.items():
                if cause := objection(agent):
                    self._report(self.nodes[name].at(field), cause)

    def _check_renames(self) -> None:
        taken: dict[str, str] = {}
        for name, agent in self.agents.items():
            for index, old in enumerate(agent.spec.renamed_from):
                if old == name:
                    cause = "is this agent's own name; give the name that it had before"
                elif old in self.names:
                    cause = "is still an agent; remove it, or give it a name that was never used"
                elif taken.get(old) == name:
                    cause = "is listed twice"
                elif old in taken:
                    cause = f"was already renamed to {taken[old]}; only one agent can succeed it"
                else:
                    taken[old] = name
                    continue
                place = self.nodes[name].at("renamed_from", index)
                self._report(place, f"renamed_from: {old} {cause}")

    def _check_scopes(self) -> None:
        """An agent with a shorter `ttl` would delete the conversations of the others."""
        first: dict[str, tuple[str, float | None]] = {}
        for name, agent in self.agents.items():
            if (terms := agent.spec.session) and terms.scope and agent.spec.type == "llm":
                other, ttl = first.setdefault(terms.scope, (name, terms.ttl))
                if ttl != terms.ttl:
                    cause = f"{other} shares the scope {terms.scope}, and has another session.ttl"
                    self._report(
                        self.nodes[name].at("session", "ttl"), f"{cause}; give both the same"
                    )

    def _check_orphans(self) -> None:
        """Middleware and hooks that would never run. A module of shared helpers is not one."""
        for module, file in self.code.files.items():
            folder, _, name = module.partition(".")
            if folder not in ("middleware", "hooks") or not file or not name:
                continue
            if name in self.names or name.startswith("_"):
                continue
            try:
                if vars(self.code.module(module)).keys() & {"before", "after"}:
                    cause = f"there is no agent {name!r}, so this file would never run"
                    self._report(Place(file), cause + agent_hint(name, self.names, self.agents))
            except LoadError as error:
                self.problems.append(error.problem(Place(file)))
