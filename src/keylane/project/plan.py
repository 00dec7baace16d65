"""What a started run relies on in its agent's definition, and what a deploy changed of that."""

import ast
import json
import re
from typing import Any, NamedTuple

from keylane.project.annotations import Annotation
from keylane.project.conditions import Condition
from keylane.project.fields.mcp import PLACEHOLDER, McpServer
from keylane.project.model import Agent
from keylane.project.renames import Names
from keylane.project.sources import digest_of
from keylane.project.tools import Tool

# The values of these are names that mean something to a reader. The others are digests.
_NAMES = ("type", "tool", "model", "fallback model", "members")
# What `on_deploy: replay` leaves to the stored steps.
_CODE = re.compile(r"(?:member [a-z0-9-]+: )*(?:workflow code|schema of tool .*)")
_MEMBER = re.compile(r"(?<=member )[a-z0-9-]+(?=: )")
MAX_NAMED_PARTS = 10


class Definition(NamedTuple):
    """An agent as one deployment had it."""

    plan: dict[str, str]
    code: dict[str, str] | None  # the parts of its workflows; 0.1.0 did not store them


def definition(agent: Agent) -> Definition:
    reached = (each.workflow_code.parts for each in agent.with_members() if each.workflow_code)
    return Definition(plan(agent), {name: it for parts in reached for name, it in parts.items()})


def secret_schemas(agent: Agent) -> list[dict[str, Any]]:
    """They say what to mask in a payload or a tool's result, where no code has read it yet."""
    members = agent.with_members()
    annotations: list[tuple[str | None, Annotation]] = [
        *((None, each.payload_annotation) for each in members),
        *((it.name, it.parameters.returns) for each in members for it in each.callable_tools),
    ]
    schemas = ((tool, annotation.secret_schema) for tool, annotation in annotations)
    return [{"result_of": tool, "schema": schema} for tool, schema in schemas if schema]


def stored_definition(text: str | None) -> Definition:
    stored = json.loads(text or "{}")
    return Definition(stored.get("plan", {}), stored.get("code"))


def plan(agent: Agent) -> dict[str, str]:
    """Each aspect by its name. Two plans are equal if a run may resume from one on the other."""
    spec = agent.spec
    aspects: dict[str, str | None] = {"type": spec.type}
    if spec.state:
        aspects["state"] = "on"
    if agent.tool:
        aspects["tool"] = agent.tool.name
    if agent.workflow_code:
        aspects["workflow code"] = agent.workflow_code.digest
    if spec.type in ("llm", "workflow"):
        aspects["model"] = spec.model
        aspects["fallback model"] = spec.fallback_model
        aspects["tool list"] = digest_of(_rules([*agent.tools, *agent.builtin_tools]))
    if spec.type == "llm":
        if agent.discoverable:
            aspects["list of discoverable tools"] = digest_of(sorted(agent.discoverable))
        aspects |= {f"MCP server {each.name}": _server(each) for each in spec.mcp_servers}
    rules = _rules(agent.approval_rules)
    options = [spec.approval.owner, spec.approval.on_rejection] if spec.approval and rules else []
    if spec.type == "llm" and spec.approval and rules and not spec.approval.wait:
        options.append("no wait")
    aspects["approval rules"] = digest_of([rules, options])
    if agent.output_schema is not None:
        aspects["output schema file"] = digest_of(agent.output_schema)
    for tool in agent.callable_tools:
        aspects[f"schema of tool {tool.former_name}"] = tool.schema_digest
    if agent.members:
        aspects["members"] = ", ".join(member.name for member in agent.members)
    for member in dict.fromkeys(agent.members):
        aspects.update({f"member {member.name}: {k}": v for k, v in plan(member).items()})
    return {aspect: value for aspect, value in aspects.items() if value is not None}


def changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """What differs between two plans, in words. Empty if they are equal."""
    return [
        _change(aspect, old.get(aspect), new.get(aspect))
        for aspect in old | new
        if old.get(aspect) != new.get(aspect)
    ]


def changed_parts(old: dict[str, str] | None, new: dict[str, str] | None) -> list[str]:
    """The functions, classes and constants that differ, in words."""
    if old is None:
        return []
    found = sorted(changes(old, new or {}))
    more = len(found) - MAX_NAMED_PARTS
    return found if more <= 1 else [*found[:MAX_NAMED_PARTS], f"so did {more} more"]


def without_code(aspects: dict[str, str], agent: Agent) -> dict[str, str]:
    """Less the code of the agent, or of those of its members, that say `on_deploy: replay`."""
    replaying = {each.name for each in agent.with_members() if each.spec.on_deploy == "replay"}
    return {
        aspect: value
        for aspect, value in aspects.items()
        if not (_CODE.fullmatch(aspect) and replaying & {agent.name, *_MEMBER.findall(aspect)})
    }


def has_workflow(aspects: dict[str, str]) -> bool:
    return any(aspect.endswith("workflow code") for aspect in aspects)


def by_original_names(aspects: dict[str, str], names: Names) -> dict[str, str]:
    """The plan with each member of a sequence under its original name: a rename changes nothing."""
    named = {}
    for aspect, value in aspects.items():
        if aspect.rpartition(": ")[2] == "members":
            value = ", ".join(map(names.original, value.split(", ")))
        named[_MEMBER.sub(lambda found: names.original(found[0]), aspect)] = value
    return named


def _change(aspect: str, old: str | None, new: str | None) -> str:
    if aspect.rpartition(": ")[2] in _NAMES:
        return f"{aspect} changed from {old or 'none'} to {new or 'none'}"
    return f"{aspect} {'was added' if old is None else 'was removed' if new is None else 'changed'}"


def _server(server: McpServer) -> str:
    """Which it is, for whom it is called and what it offers. A credential may change freely."""
    per_run = sorted(
        (name.lower(), found["path"])
        for name, text in server.headers.items()
        for found in PLACEHOLDER.finditer(text)
        if found["path"]
    )
    where = server.url or [*server.command, *server.args]
    return digest_of([where, per_run, sorted(set(server.tools)), server.discoverable])


def _rules(rules: list[tuple[Tool | str, Condition | None]]) -> list[tuple[str, str]]:
    """Without their order, and without the conditions' spacing and style of quotes."""
    written = {
        (tool if isinstance(tool, str) else tool.name, ast.unparse(rule.expression) if rule else "")
        for tool, rule in rules
    }
    return sorted(written)
