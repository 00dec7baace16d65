"""Calls to `trigger_agent` and `trigger_agent_at` in the project's code that cannot work."""

import ast
from collections.abc import Iterator, Mapping

from keylane.project.builtin.triggers import TRIGGERS
from keylane.project.code import ProjectCode
from keylane.project.model import Agent
from keylane.project.problems import Place, Problem, suggestion


def trigger_warnings(code: ProjectCode, agents: Mapping[str, Agent]) -> Iterator[Problem]:
    known = {name for each in agents.values() for name in (each.name, *each.spec.renamed_from)}
    for file, source in code.sources.items():
        if b"trigger_agent" not in source:
            continue
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError):  # nothing imports it
            continue
        names = _imported(nodes)
        dropped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for call in nodes:
            if not (
                isinstance(call, ast.Call) and (tool := names.get(getattr(call.func, "id", "")))
            ):
                continue
            place, agent = Place(file, call.lineno), _agent_in(call)
            if call in dropped:
                cause = f"this {tool} starts nothing: await it, or give it to asyncio.run"
                yield Problem(place, cause)
            if agent is not None and agent not in known:
                cause = f"this {tool} will fail: no agent is named {agent[:100]!r}"
                yield Problem(place, cause + suggestion(agent, agents))


def _imported(nodes: list[ast.AST]) -> dict[str, str]:
    """The triggers, by the names that a module has for them."""
    return {
        each.asname or each.name: each.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module == "keylane.tools"
        for each in node.names
        if each.name in TRIGGERS
    }


def _agent_in(call: ast.Call) -> str | None:
    match [*call.args[:1], *(each.value for each in call.keywords if each.arg == "agent_name")]:
        case [ast.Constant(value=str() as name)]:
            return name
    return None
