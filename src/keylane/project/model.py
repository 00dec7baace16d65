"""A loaded project: its agents and connectors, with every name resolved to what it names."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from keylane.errors import UsageError
from keylane.project.annotations import Annotation
from keylane.project.code import ProjectCode
from keylane.project.conditions import Condition
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.problems import LoadError, Problem
from keylane.project.schedules.fields import ScheduleSpec
from keylane.project.spec import AgentSpec
from keylane.project.tools import Function, Tool
from keylane.project.workflow_code import WorkflowCode

# The names that `tools:` takes with no module. agents/llm/loop.py gives each its function.
BUILTIN_TOOLS = tuple(
    f"web_browser_{name}" for name in ("open", "observe", "read", "act", "screenshot", "close")
)


@dataclass(eq=False)
class Agent:
    spec: AgentSpec
    tool: Tool | None = None
    workflow: Function | None = None
    members: list["Agent"] = field(default_factory=list)
    tools: list[tuple[Tool, Condition | None]] = field(default_factory=list)
    builtin_tools: list[tuple[str, Condition | None]] = field(default_factory=list)
    discoverable: set[str] = field(default_factory=set)  # those of both that a model searches for
    approval_rules: list[tuple[Tool | str, Condition | None]] = field(default_factory=list)
    notify: Tool | None = None
    # Each of these may be sync or async. Call them with positional arguments, `context` last.
    middleware_before: Function | None = None
    middleware_after: Function | None = None
    hook_before: Function | None = None
    hook_after: Function | None = None
    after_takes_text: bool = False  # its `after` middleware has `response: str`
    deliverable: Function | None = None
    custom_guardrails: dict[str, Function] = field(default_factory=dict)  # by name
    output_schema: dict[str, Any] | None = None
    workflow_code: WorkflowCode | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def payload_annotation(self) -> Annotation:
        if self.tool:
            return self.tool.parameters.annotation("payload")
        if self.workflow and len(names := [*Tool.of(self.workflow).signature.parameters]) > 1:
            return Tool.of(self.workflow).parameters.annotation(names[1])
        return Annotation(Any)

    @cached_property
    def tool_names(self) -> frozenset[str]:
        """Of all that it and its members may call, as stored steps have them."""
        tools = (tool for each in self.with_members() for tool in each.callable_tools)
        return frozenset(name for tool in tools for name in (tool.name, tool.former_name))

    def with_members(self) -> list["Agent"]:
        """Itself, and every agent that its sequence runs."""
        return [self, *(each for member in self.members for each in member.with_members())]

    @property
    def callable_tools(self) -> list[Tool]:
        """The project's functions that a run may call: its own, listed, or in its workflow."""
        own = [self.tool] if self.tool else []
        reached = self.workflow_code.tools if self.workflow_code else ()
        return list(dict.fromkeys([*own, *(tool for tool, _ in self.tools), *reached]))

    @property
    def has_workflow(self) -> bool:
        return any(each.workflow for each in self.with_members())


@dataclass(frozen=True)
class Connector:
    spec: ConnectorSpec
    when: Condition | None = None


@dataclass(frozen=True, eq=False)
class Project:
    directory: Path
    deployment: str
    agents: dict[str, Agent]
    connectors: list[Connector]
    warnings: list[Problem]
    code: ProjectCode = field(repr=False)
    schedules: list[ScheduleSpec]  # the connectors that have no topic, and are not in `connectors`

    @cached_property
    def typed_agents(self) -> frozenset[str]:
        """Those whose output is written with a schema that tells more types apart than JSON."""
        specs = (each.spec for each in self.connectors if each.spec.mode == "outbound")
        typed = (spec for spec in specs if {spec.format, spec.key_format} & {"avro", "protobuf"})
        return frozenset(name for spec in typed for name in spec.agents)

    def function(self, folder: str, reference: str) -> Function:
        """Resolve a reference such as ("migrations", "archive.v2"), or raise `UsageError`."""
        try:
            return self.code.function(folder, reference)
        except LoadError as error:
            message = str(Problem(error.place, error.cause)) if error.place else error.cause
            raise UsageError(message) from None
