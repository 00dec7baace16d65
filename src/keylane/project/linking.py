"""Resolves the names in one agent's fields to the project's functions and schemas."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence

from keylane.project import signatures
from keylane.project.code import ProjectCode, public_functions
from keylane.project.conditions import Condition
from keylane.project.connic import is_connic_tool, unsupported
from keylane.project.documents import YamlNode, read_output_schema
from keylane.project.fields.guardrail_linking import link_guardrails
from keylane.project.model import BUILTIN_TOOLS, Agent
from keylane.project.problems import LoadError, Place, Problem, suggestion
from keylane.project.spec import AgentSpec, Approval
from keylane.project.tools import Tool, is_declared
from keylane.project.workflow_code import workflow_code

_NOTIFY_ARGUMENTS = ("token", "owner", "deadline", "tool", "arguments", "message", "resume_token")
_TYPE_FIELDS = {"llm": "model", "tool": "tool_name", "workflow": "workflow", "sequential": "agents"}
_HOOK_FOLDERS = {
    "middleware": ("middleware", {"before": ["content"], "after": ["response"]}),
    "hooks": (
        "hook",
        {"before": ["tool_name", "params"], "after": ["tool_name", "params", "result"]},
    ),
}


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
        if is_connic_tool(reference) and reference not in BUILTIN_TOOLS:
            raise LoadError(unsupported(reference))
        tool = Tool.of(self._code.function("tools", reference))
        signatures.check_tool(tool)
        return tool

    def _expand(self, reference: str) -> Sequence[Tool | str]:
        """What a reference or a wildcard names. A built-in tool is given by its name."""
        if "." not in reference and not reference.startswith("*"):
            if builtin := fnmatch.filter(BUILTIN_TOOLS, reference):
                return builtin
            if not is_connic_tool(reference) and (hint := suggestion(reference, BUILTIN_TOOLS)):
                raise LoadError(f"there is no built-in tool {reference!r}{hint}")
        if "*" not in reference or is_connic_tool(reference):
            return [self._tool(reference)]
        functions = public_functions(self._code.module_of("tools", reference))
        names = fnmatch.filter(functions, reference.rpartition(".")[2])
        helpers = _helpers([Tool.of(function) for function in functions.values()])
        tools = [tool for name in names if (tool := Tool.of(functions[name])) not in helpers]
        if not tools:
            raise LoadError(f"{reference!r} matches no public function")
        for tool in tools:
            with self._reporting("tools"):
                signatures.check_tool(tool)
        return tools

    def _link_tools(self) -> None:
        chosen: dict[Tool | str, int] = {}  # with the index of the entry that decides for it
        rules = self._spec.tools
        # A tool's own entry outranks a wildcard, and a later entry an earlier one.
        for index in sorted(range(len(rules)), key=lambda at: "*" not in rules[at].reference):
            with self._reporting("tools", index):
                chosen.update(dict.fromkeys(self._expand(rules[index].reference), index))
        helpers = _helpers([tool for tool in chosen if isinstance(tool, Tool)])
        taken: dict[str, str] = {}
        for tool, index in sorted(chosen.items(), key=lambda entry: entry[1]):
            rule = rules[index]
            if tool in helpers and "*" in rule.reference:
                continue
            condition = Condition(rule.condition) if rule.condition else None
            if isinstance(tool, str):
                self.agent.builtin_tools.append((tool, condition))
                short, full = tool, tool
            else:
                self.agent.tools.append((tool, condition))
                short, full = tool.short_name, tool.name
            if taken.setdefault(short, full) != full:
                cause = f"a model would know both {taken[short]} and {full} as {short!r}"
                self._report(f"{cause}; rename one", "tools", index)

    def _link_approval(self, approval: Approval) -> None:
        for index, rule in enumerate(approval.tools):
            with self._reporting("approval", "tools", index):
                condition = Condition(rule.condition, strict=True) if rule.condition else None
                self.agent.approval_rules += [(t, condition) for t in self._expand(rule.reference)]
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
            if folder == "middleware" and callable(defined.get("cleanup")):
                raise LoadError(unsupported("cleanup"), function=defined["cleanup"])
            if not functions.keys() & defined.keys():
                raise LoadError("the file defines neither `before` nor `after`")


def _helpers(tools: list[Tool]) -> set[Tool]:
    """The functions that reconcile or verify for these tools."""
    pairs = [(tool.declaration.reconcile, tool.declaration.verify) for tool in tools]
    return {Tool.of(function) for pair in pairs for function in pair if function is not None}
