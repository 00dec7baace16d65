"""Turns a project folder into a `Project`, or into a list of everything that is wrong with it."""

import functools
import graphlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from keylane.errors import UsageError
from keylane.project.advice import advice_on
from keylane.project.code import Code
from keylane.project.connectors import load_connectors
from keylane.project.documents import Node, merged, read_document
from keylane.project.linking import Linker
from keylane.project.model import Agent, Project
from keylane.project.problems import InvalidProject, Place, Problem, Refused
from keylane.project.renames import agent_hint, rename_problems
from keylane.project.sources import deployment_of, read_sources
from keylane.project.spec import AgentSpec
from keylane.project.validation import validate
from keylane.scrubbing import declare

_IDENTITY = ("name", "description", "renamed_from")


def load_project(directory: str | os.PathLike[str]) -> Project:
    """Raises one `UsageError` that lists every problem as `file:line: cause`."""
    root = Path(directory).resolve()
    if not os.path.isdir(root / "agents"):
        cause = "has no agents/ folder" if os.path.isdir(root) else "is not a folder"
        raise UsageError(f"{root} {cause}. Name a project, or make one with `keylane init DIR`.")
    return _Loader(root).project()


class _Loader:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.problems: list[Problem] = []
        self.sources = read_sources(directory, self.problems)
        self.code = Code(directory, self.sources)
        self.agents: dict[str, Agent] = {}
        self.nodes: dict[str, Node] = {}
        self.names: set[str] = set()  # of broken agents too: naming one is not a second problem

    def project(self) -> Project:
        self.code.activate()
        self._load_agents()
        self.problems.extend(_link_members(self.agents, self.nodes, self.names))
        self.problems.extend(rename_problems(self.agents, self.nodes, self.names))
        self.problems.extend(_orphans(self.code, self.names, self.agents))
        documents = self._documents("connectors")
        connectors = load_connectors(documents, self.names, self.agents, self.problems)
        if not self.agents and not self.problems:
            raise UsageError(f"{self.directory / 'agents'} holds no agent. Add one as NAME.yaml.")
        if self.problems:
            raise InvalidProject(self.problems)
        advice = {
            warning
            for name, agent in self.agents.items()
            for warning in advice_on(agent, self.nodes[name], self.code)
        }
        deployment = deployment_of(self.sources)
        return Project(
            self.directory, deployment, self.agents, connectors, sorted(advice), self.code
        )

    def _documents(self, folder: str) -> dict[str, Node]:
        documents = {}
        for file, content in self.sources.items():
            if file.startswith(f"{folder}/") and not file.endswith(".py"):
                try:
                    documents[file] = read_document(file, content)
                except Refused as error:
                    self.problems.append(Problem(error.place or Place(file), error.cause))
                    if folder == "agents":
                        self.names.add(PurePosixPath(file).stem)
        return documents

    def _load_agents(self) -> None:
        documents = {PurePosixPath(file): node for file, node in self._documents("agents").items()}
        defaults: dict[PurePosixPath, Node] = {}
        for path, node in documents.items():
            if path.stem == "_defaults":
                if path.parent in defaults:
                    cause = (
                        f"{defaults[path.parent].place.file} already holds this folder's defaults"
                    )
                    self.problems.append(Problem(node.place, cause))
                defaults[path.parent] = self._defaults(node)
        for path, node in documents.items():
            if path.stem != "_defaults":
                layers = [defaults[each] for each in reversed(path.parents) if each in defaults]
                self._load_agent(functools.reduce(merged, [*layers, node]), path.stem)

    def _defaults(self, node: Node) -> Node:
        assert isinstance(node.value, dict)
        for field in node.value.keys() & _IDENTITY:
            cause = f"{field!r} belongs in each agent's own file, not in the defaults"
            self.problems.append(Problem(node.at(field), cause))
        shared = Node({k: v for k, v in node.value.items() if k not in _IDENTITY}, node.place)
        validate(AgentSpec, shared, self.problems, partial=True)
        return shared

    def _load_agent(self, node: Node, stem: str) -> None:
        spec = validate(AgentSpec, node, self.problems)
        if spec is None:
            self.names.add(str(node.plain().get("name") or stem))
            return
        declare(spec.secrets)
        if spec.name in self.agents:
            cause = f"the name {spec.name!r} is taken by {self.nodes[spec.name].at('name')}"
            self.problems.append(Problem(node.at("name"), cause))
        agent = Linker(spec, node, self.code, self.sources, self.problems).link()
        self.names.add(spec.name)
        self.agents.setdefault(spec.name, agent)
        self.nodes.setdefault(spec.name, node)


def _link_members(
    agents: dict[str, Agent], nodes: dict[str, Node], names: Collection[str]
) -> Iterator[Problem]:
    sequences = {name: agent for name, agent in agents.items() if agent.spec.type == "sequential"}
    for name, agent in sequences.items():
        for index, member in enumerate(agent.spec.agents):
            place = nodes[name].at("agents", index)
            if member not in names:
                hint = agent_hint(member, names, agents)
                yield Problem(place, f"there is no agent {member!r}{hint}")
            elif member in agents:
                agent.members.append(agents[member])
                if agents[member].spec.concurrency:
                    rule = nodes[member].at("concurrency")
                    cause = f"the member {member} has a concurrency rule of its own, at {rule}"
                    yield Problem(place, f"{cause}; move the rule to {name}")
    try:
        graphlib.TopologicalSorter({n: a.spec.agents for n, a in sequences.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        cause = f"a sequence cannot contain itself: {' -> '.join(cycle)}"
        yield Problem(nodes[cycle[0]].at("agents"), cause)


def _orphans(code: Code, names: Collection[str], agents: dict[str, Agent]) -> Iterator[Problem]:
    """Middleware and hooks that would never run. A module of shared helpers is not one."""
    for module, file in code.files.items():
        folder, _, name = module.partition(".")
        if folder not in ("middleware", "hooks") or not file or not name:
            continue
        if name in names or name.startswith("_"):
            continue
        try:
            if vars(code.module(module)).keys() & {"before", "after"}:
                cause = f"there is no agent {name!r}, so this file would never run"
                yield Problem(Place(file), cause + agent_hint(name, names, agents))
        except Refused as error:
            yield Problem(error.place or Place(file), error.cause)
