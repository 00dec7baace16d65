"""Resolves the names in one agent's fields to the project's functions and schemas."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence

from keylane.project import signatures
from keylane.project.code import Code, public_functions
from keylane.project.conditions import Condition
from keylane.project.connic import is_connic_tool, lacking
from keylane.project.documents import Node
from keylane.project.model import BUILTIN_TOOLS, Agent
from keylane.project.output_schemas import read_output_schema
from keylane.project.problems import Place, Problem, Refused, suggestion
from keylane.project.spec import AgentSpec, Approval
from keylane.project.tools import Tool, is_declared
from keylane.project.workflow_code import workflow_code

_NEEDED = {"llm": "model", "tool": "tool_name", "workflow": "workflow", "sequential": "agents"}
_AROUND = {
    "middleware": ("middleware", {"before": ["content"], "after": ["response"]}),
    "hooks": (
        "hook",
        {"before": ["tool_name", "params"], "after": ["tool_name", "params", "result"]},
    ),
}


class Linker:
    """Builds `agent`, and adds to `problems` whatever stands in the way."""

    def __init__(
        self,
        spec: AgentSpec,
        node: Node,
        code: Code,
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
            with self._noting("tool_name"):
                agent.tool = self._tool(spec.tool_name)
                signatures.check_called_with(agent.tool, "a tool agent's function", "payload")
        if spec.type == "workflow" and spec.workflow:
            self._link_workflow(spec.workflow)
        if spec.type in ("llm", "workflow"):
            self._link_tools()
            if spec.output_schema:
                with self._noting("output_schema"):
                    agent.output_schema = read_output_schema(spec.output_schema, self._sources)
        if spec.approval:
            self._link_approval(spec.approval)
        if spec.health.deliverable:
            with self._noting("health", "deliverable"):
                check = self._code.function("checks", spec.health.deliverable)
                agent.deliverable = signatures.with_context(check, "a check", "output")
        for folder in _AROUND:
            if self._code.files.get(f"{folder}.{spec.name}"):
                self._link_around(folder)
        return agent

    @contextlib.contextmanager
    def _noting(self, *path: str | int, place: Place | None = None) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            defined = self._code.place_of(error.function) if error.function else None
            at = error.place or defined or place or self._node.at(*path)
            self._problems.append(Problem(at, error.cause))

    def _check_type(self) -> None:
        kind, written = self._spec.type, self._node.plain()
        meant = {other: name for other, name in _NEEDED.items() if written.get(name)}
        stray = {
            other: name
            for other, name in meant.items()
            if other not in (kind, "llm") and self._node.at(name).file == self._node.place.file
        }
        for other, name in stray.items():
            cause = f"{name!r} needs `type: {other}`, but this agent's type is {kind}"
            self._problems.append(Problem(self._node.at(name), cause))
        if kind not in meant and not stray:
            cause = f"an agent of type {kind} needs {_NEEDED[kind]!r}"
            self._problems.append(Problem(self._node.place, cause))

    def _link_workflow(self, reference: str) -> None:
        with self._noting("workflow"):
            self.agent.workflow = self._code.function("workflows", reference)
            signatures.check_workflow(self.agent.workflow)
            self.agent.workflow_code = workflow_code(self._code, reference)
            for tool in self.agent.workflow_code.tools:
                if is_declared(tool.function):  # any other may never be run as a step
                    with self._noting("workflow"):
                        signatures.check_tool(tool)

    def _tool(self, reference: str) -> Tool:
        if is_connic_tool(reference) and reference not in BUILTIN_TOOLS:
            raise Refused(lacking(reference))
        tool = Tool.of(self._code.function("tools", reference))
        signatures.check_tool(tool)
        return tool

    def _expand(self, reference: str) -> Sequence[Tool | str]:
        """What a reference or a wildcard names. A built-in tool is given by its name."""
        if "." not in reference and not reference.startswith("*"):
            if builtin := fnmatch.filter(BUILTIN_TOOLS, reference):
                return builtin
            if not is_connic_tool(reference) and (hint := suggestion(reference, BUILTIN_TOOLS)):
                raise Refused(f"there is no built-in tool {reference!r}{hint}")
        if "*" not in reference or is_connic_tool(reference):
            return [self._tool(reference)]
        functions = public_functions(self._code.module_of("tools", reference))
        names = fnmatch.filter(functions, reference.rpartition(".")[2])
        assistants = _assistants([Tool.of(function) for function in functions.values()])
        tools = [tool for name in names if (tool := Tool.of(functions[name])) not in assistants]
        if not tools:
            raise Refused(f"{reference!r} matches no public function")
        for tool in tools:
            with self._noting("tools"):
                signatures.check_tool(tool)
        return tools

    def _link_tools(self) -> None:
        chosen: dict[Tool | str, int] = {}  # with the index of the entry that decides for it
        rules = self._spec.tools
        # A tool's own entry outranks a wildcard, and a later entry an earlier one.
        for index in sorted(range(len(rules)), key=lambda at: "*" not in rules[at].reference):
            with self._noting("tools", index):
                chosen.update(dict.fromkeys(self._expand(rules[index].reference), index))
        assistants = _assistants([tool for tool in chosen if isinstance(tool, Tool)])
        taken: dict[str, str] = {}
        for tool, index in sorted(chosen.items(), key=lambda entry: entry[1]):
            rule = rules[index]
            if tool in assistants and "*" in rule.reference:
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
                self._problems.append(
                    Problem(self._node.at("tools", index), f"{cause}; rename one")
                )

    def _link_approval(self, approval: Approval) -> None:
        for index, rule in enumerate(approval.tools):
            with self._noting("approval", "tools", index):
                condition = Condition(rule.condition, strict=True) if rule.condition else None
                self.agent.approval_rules += [(t, condition) for t in self._expand(rule.reference)]
        if approval.notify:
            with self._noting("approval", "notify"):
                self.agent.notify = self._tool(approval.notify)
                signatures.check_notify(self.agent.notify)

    def _link_around(self, folder: str) -> None:
        role, functions = _AROUND[folder]
        place = Place(f"{folder}/{self._spec.name}.py")
        with self._noting(place=place):
            defined = vars(self._code.module(f"{folder}.{self._spec.name}"))
            for name in functions.keys() & defined.keys():
                with self._noting(place=place):
                    title = f"the {role} `{name}`"
                    function = signatures.with_context(defined[name], title, *functions[name])
                    setattr(self.agent, f"{role}_{name}", function)
            if folder == "middleware" and callable(defined.get("cleanup")):
                raise Refused(lacking("cleanup"), function=defined["cleanup"])
            if not functions.keys() & defined.keys():
                raise Refused("the file defines neither `before` nor `after`")


def _assistants(tools: list[Tool]) -> set[Tool]:
    """The functions that reconcile or verify for these tools."""
    pairs = [(tool.declaration.reconcile, tool.declaration.verify) for tool in tools]
    return {Tool.of(function) for pair in pairs for function in pair if function is not None}
