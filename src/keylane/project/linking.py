"""Resolves the names in one agent's fields to the project's functions and schemas."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keylane.project import signatures
from keylane.project.builtin.triggers import TRIGGERS
from keylane.project.checks.flow import flow_problems
from keylane.project.code import ProjectCode, public_functions
from keylane.project.conditions import Condition
from keylane.project.connic import is_connic_tool, not_supplied, unsupported
from keylane.project.documents import YamlNode, read_output_schema
from keylane.project.fields.guardrail_linking import link_guardrails
from keylane.project.model import BUILTIN_TOOLS, Agent
from keylane.project.problems import LoadError, Place, Problem, suggestion
from keylane.project.spec import AgentSpec, Approval, ToolRule
from keylane.project.tools import SEARCH_TOOLS, USE_TOOL, Tool, is_declared
from keylane.project.workflow_code import workflow_code
from keylane.scrubbing import declare

_NOTIFY_ARGUMENTS = ("token", "owner", "deadline", "tool", "arguments", "message", "resume_token")
_TYPE_FIELDS = {"llm": "model", "tool": "tool_name", "workflow": "workflow", "sequential": "agents"}
_HOOK_FOLDERS = {
    "middleware": ("middleware", {"before": ["content"], "after": ["response"]}),
    "hooks": (
        "hook",
        {"before": ["tool_name", "params"], "after": ["tool_name", "params", "result"]},
    ),
}


class _Choice(NamedTuple):
    """The entry that decides for a tool."""

    field: str
    position: int
    rule: ToolRule

    @property
    def is_wildcard(self) -> bool:
        return "*" in self.rule.reference


class Linker:
    """Builds `agent`, and adds to `problems` whatever is wrong with it."""

    def __init__(
        self,
        spec: AgentSpec,
        node: YamlNode,
        code: ProjectCode,
        sources: dict[str, bytes],
        problems: list[Problem],
    ) -> None:
        self.agent = Agent(spec)
        self._spec = spec
        self._node = node
        self._code = code
        self._sources = sources
        self._problems = problems

    def link(self) -> Agent:
        spec, agent = self._spec, self.agent
        self._check_type()
        self._problems.extend(flow_problems(spec, self._node))
        if spec.type == "tool" and spec.tool_name:
            with self._reporting("tool_name"):
                agent.tool = self._tool(spec.tool_name)
                signatures.check_agent_function(agent.tool)
        if spec.type == "workflow" and spec.workflow:
            self._link_workflow(spec.workflow)
        if spec.type in ("llm", "workflow"):
            self._link_tools()
            if spec.output_schema:
                with self._reporting("output_schema"):
                    agent.output_schema = read_output_schema(spec.output_schema, self._sources)
        self._link_servers()
        if spec.approval:
            self._link_approval(spec.approval)
        if spec.health.deliverable:
            with self._reporting("health", "deliverable"):
                check = self._code.function("checks", spec.health.deliverable)
                agent.deliverable = signatures.with_context(check, "a check", "output")
        for folder in _HOOK_FOLDERS:
            if self._code.files.get(f"{folder}.{spec.name}"):
                self._link_hooks(folder)
        agent.custom_guardrails = link_guardrails(
            spec.guardrails, spec.model, self._node, self._code, self._problems
        )
        return agent

    @contextlib.contextmanager
    def _reporting(self, *path: str | int, place: Place | None = None) -> Iterator[None]:
        """Turn a `LoadError` into a problem of the field at `path`, and go on."""
        try:
            yield
        except LoadError as error:
            defined = self._code.place_of(error.function) if error.function else None
            self._problems.append(error.problem(defined or place or self._node.at(*path)))

    def _report(self, cause: str, *path: str | int) -> None:
        self._problems.append(Problem(self._node.at(*path), cause))

    def _check_type(self) -> None:
        kind, written = self._spec.type, self._node.plain()
        meant = {other: name for other, name in _TYPE_FIELDS.items() if written.get(name)}
        stray = {
            other: name
            for other, name in meant.items()
            if other not in (kind, "llm") and self._node.at(name).file == self._node.place.file
        }
        for other, name in stray.items():
            self._report(f"{name!r} needs `type: {other}`, but this agent's type is {kind}", name)
        if kind not in meant and not stray:
            self._report(f"an agent of type {kind} needs {_TYPE_FIELDS[kind]!r}")

    def _link_workflow(self, reference: str) -> None:
        with self._reporting("workflow"):
            self.agent.workflow = self._code.function("workflows", reference)
            signatures.check_workflow(self.agent.workflow)
            self.agent.workflow_code = workflow_code(self._code, reference)
            for tool in self.agent.workflow_code.tools:
                if is_declared(tool.function):  # any other may never be run as a step
                    with self._reporting("workflow"):
                        signatures.check_tool(tool, by_name=False)

    def _tool(self, reference: str) -> Tool:
        if reference.startswith("api:"):
            raise LoadError(unsupported(reference))
        server = reference.partition(".")[0]
        if self._is_server(server) and f"tools.{server}" not in self._code.files:
            raise LoadError(
                f"{reference!r} is a tool of an MCP server, which only a model can call; "
                "choose among those with the server's own `tools`"
            )
        if reference.isidentifier() and not self._has_bare(reference):
            raise LoadError(self._no_bare_tool(reference))
        tool = Tool.of(self._code.function("tools", reference))
        signatures.check_tool(tool)
        return tool

    def _is_server(self, name: str) -> bool:
        return any(server.name == name for server in self._spec.mcp_servers)

    def _has_bare(self, name: str) -> bool:
        found = self._code.files.get("tools") and getattr(self._code.module("tools"), name, None)
        return callable(found)

    def _no_bare_tool(self, name: str) -> str:
        if name in (*BUILTIN_TOOLS, *TRIGGERS):
            return f"{name!r} is a built-in tool, which only a model can call"
        if name in (SEARCH_TOOLS, USE_TOOL):
            return f"{name!r} is offered by itself when an agent has discoverable tools; remove it"
        near = suggestion(name, [*self._code.bare_tools(), *BUILTIN_TOOLS, *TRIGGERS], cutoff=0.8)
        if is_connic_tool(name) and not near:
            return not_supplied(name)
        if f"tools.{name}" in self._code.files:
            return f"{name!r} is a module; write {name}.function, or {name}.* for all of them"
        others = "module.function" + " or server.tool" * bool(self._spec.mcp_servers)
        hint = near or f"; name any other as {others}"
        return f"{name!r} is neither a built-in tool nor a function in tools/__init__.py{hint}"

    def _expand(self, reference: str) -> Sequence[Tool | str]:
        """What a reference or a wildcard names. A built-in tool is given by its name."""
        is_bare = "." not in reference and not reference.startswith("*")
        builtin = fnmatch.filter(BUILTIN_TOOLS, reference) if is_bare else []
        if is_bare and (triggers := self._triggers(reference)) and not builtin:
            return triggers
        elsewhere = reference.startswith("api:") or self._is_server(reference.partition(".")[0])
        if "*" not in reference or elsewhere:
            return builtin or [self._tool(reference)]
        if is_bare:
            functions = self._code.bare_tools()
        else:
            functions = public_functions(self._code.module_of("tools", reference))
        names = fnmatch.filter(functions, reference.rpartition(".")[2])
        helpers = _helpers([Tool.of(function) for function in functions.values()])
        tools = [tool for name in names if (tool := Tool.of(functions[name])) not in helpers]
        if not tools and not builtin:
            if is_connic_tool(reference):
                raise LoadError(not_supplied(reference))
            raise LoadError(f"{reference!r} matches no public function")
        for tool in tools:
            with self._reporting("tools"):
                signatures.check_tool(tool)
        return [*builtin, *tools]

    def _triggers(self, reference: str) -> list[Tool]:
        """None if the reference names a function of the project's, which goes first."""
        if not (names := fnmatch.filter(TRIGGERS, reference)):
            return []
        own, builtin = self._code.bare_tools(), [each.function for each in TRIGGERS.values()]
        hidden = any(own[name] not in builtin for name in fnmatch.filter(own, reference))
        return [] if hidden else [TRIGGERS[name] for name in names]

    def _choose(self, field: str, rules: Sequence[ToolRule]) -> dict[Tool | str, _Choice]:
        chosen: dict[Tool | str, _Choice] = {}
        # A tool's own entry outranks a wildcard, and a later entry an earlier one.
        for index in sorted(range(len(rules)), key=lambda at: "*" not in rules[at].reference):
            with self._reporting(field, index):
                choice = _Choice(field, index, rules[index])
                chosen.update(dict.fromkeys(self._expand(choice.rule.reference), choice))
        return dict(sorted(chosen.items(), key=lambda entry: entry[1].position))

    def _link_tools(self) -> None:
        spec, agent = self._spec, self.agent
        chosen = self._choose("tools", spec.tools)
        hidden = spec.discoverable_tools if spec.type == "llm" else ()
        for tool, choice in self._choose("discoverable_tools", hidden).items():
            if tool not in chosen or (chosen[tool].is_wildcard and not choice.is_wildcard):
                chosen[tool] = choice
            elif not choice.is_wildcard:
                cause = f"{choice.rule.reference} is under `tools` too; list it in one place"
                self._report(cause, choice.field, choice.position)
        helpers = _helpers([tool for tool in chosen if isinstance(tool, Tool)])
        taken: dict[str, str] = {}
        if hidden or (spec.type == "llm" and any(each.discoverable for each in spec.mcp_servers)):
            taken = {name: f"Keylane's {name}" for name in (SEARCH_TOOLS, USE_TOOL)}
        for tool, choice in chosen.items():
            if tool in helpers and choice.is_wildcard:
                continue
            condition = Condition(choice.rule.condition) if choice.rule.condition else None
            if isinstance(tool, str):
                agent.builtin_tools.append((tool, condition))
                short, full = tool, tool
            else:
                agent.tools.append((tool, condition))
                short, full = tool.short_name, tool.name
            if choice.field == "discoverable_tools":
                agent.discoverable.add(full)
            if taken.setdefault(short, full) != full:
                cause = f"a model would know both {taken[short]} and {full} as {short!r}"
                self._report(f"{cause}; rename one", choice.field, choice.position)

    def _link_servers(self) -> None:
        for index, server in enumerate(self._spec.mcp_servers):
            declare(server.secrets)
            if (module := f"tools.{server.name}") in self._code.files:
                file = self._code.files[module] or f"tools/{server.name}/"
                cause = f"{server.name}.x would name a tool of both this server and {file}"
                self._report(f"{cause}; rename the server", "mcp_servers", index, "name")

    def _gated(self, reference: str) -> Sequence[Tool | str]:
        """An MCP server's tools are known only at run time, so a rule for them stays text."""
        prefix, _, tool = reference.partition(".")
        listed = [each for each in self.agent.callable_tools if each.short_name == reference]
        if listed and not self._has_bare(reference):
            return listed
        if not tool or f"tools.{prefix}" in self._code.files or prefix.startswith("api:"):
            return self._expand(reference)
        # It may be a server of a member, which `check_server_rules` finds out.
        if self._is_server(prefix) or self._spec.type == "sequential":
            return [reference]
        if hint := suggestion(prefix, [server.name for server in self._spec.mcp_servers]):
            raise LoadError(f"there is no MCP server {prefix!r}{hint}")
        return self._expand(reference)

    def _link_approval(self, approval: Approval) -> None:
        for index, rule in enumerate(approval.tools):
            with self._reporting("approval", "tools", index):
                condition = Condition(rule.condition, strict=True) if rule.condition else None
                self.agent.approval_rules += [(t, condition) for t in self._gated(rule.reference)]
        if approval.notify:
            with self._reporting("approval", "notify"):
                self.agent.notify = self._tool(approval.notify)
                signatures.check_keywords(self.agent.notify, "a notify tool", _NOTIFY_ARGUMENTS)

    def _link_hooks(self, folder: str) -> None:
        role, functions = _HOOK_FOLDERS[folder]
        place = Place(f"{folder}/{self._spec.name}.py")
        with self._reporting(place=place):
            defined = vars(self._code.module(f"{folder}.{self._spec.name}"))
            for name in functions.keys() & defined.keys():
                with self._reporting(place=place):
                    title = f"the {role} `{name}`"
                    function = signatures.with_context(defined[name], title, *functions[name])
                    setattr(self.agent, f"{role}_{name}", function)
                    if (role, name) == ("middleware", "after"):
                        self.agent.after_takes_text = signatures.takes_text(defined[name])
            if folder == "middleware" and callable(defined.get("cleanup")):
                raise LoadError(unsupported("cleanup"), function=defined["cleanup"])
            if not functions.keys() & defined.keys():
                raise LoadError("the file defines neither `before` nor `after`")


def check_server_rules(
    agents: dict[str, Agent], nodes: dict[str, YamlNode], problems: list[Problem]
) -> None:
    """Once the members are linked: a sequence's rule for `server.tool` needs such a server."""
    for name, agent in agents.items():
        if agent.spec.type != "sequential" or not agent.spec.approval:
            continue
        reached = [agent]
        for each in reached:  # not `with_members`: a sequence may wrongly contain itself
            reached += [member for member in each.members if member not in reached]
        servers = {server.name for each in reached for server in each.spec.mcp_servers}
        unresolved = {rule for rule, _ in agent.approval_rules if isinstance(rule, str)}
        for index, rule in enumerate(agent.spec.approval.tools):
            prefix, dot, _ = rule.reference.partition(".")
            if dot and rule.reference in unresolved and prefix not in servers:
                cause = f"there is no tools/{prefix}.py, and no member has an MCP server {prefix!r}"
                place = nodes[name].at("approval", "tools", index)
                problems.append(Problem(place, cause + suggestion(prefix, servers)))


def _helpers(tools: list[Tool]) -> set[Tool]:
    """The functions that reconcile or verify for these tools."""
    pairs = [(tool.declaration.reconcile, tool.declaration.verify) for tool in tools]
    return {Tool.of(function) for pair in pairs for function in pair if function is not None}
