"""What a started run relies on in its agent's definition, and what a deploy changed of that."""

import ast
import re

from keylane.project.conditions import Condition
from keylane.project.model import Agent
from keylane.project.renames import Names
from keylane.project.sources import digest_of
from keylane.project.tools import Tool

# The values of these are names that mean something to a reader. The others are digests.
_NAMES = ("type", "tool", "model", "fallback model", "members")
_MEMBER = re.compile(r"(?<=member )[a-z0-9-]+(?=: )")


def plan(agent: Agent) -> dict[str, str]:
    """Each aspect by its name. Two plans are equal if a run may resume from one on the other."""
    spec = agent.spec
    aspects: dict[str, str | None] = {"type": spec.type}
    if agent.tool:
        aspects["tool"] = agent.tool.name
    if agent.workflow_code:
        aspects["workflow code"] = agent.workflow_code.digest
    if spec.type in ("llm", "workflow"):
        aspects["model"] = spec.model
        aspects["fallback model"] = spec.fallback_model
        aspects["tool list"] = digest_of(_rules([*agent.tools, *agent.builtin_tools]))
    rules = _rules(agent.approval_rules)
    options = [spec.approval.owner, spec.approval.on_rejection] if spec.approval and rules else []
    aspects["approval rules"] = digest_of([rules, options])
    if agent.output_schema is not None:
        aspects["output schema file"] = digest_of(agent.output_schema)
    for tool in agent.callable_tools:
        aspects[f"schema of tool {tool.name}"] = tool.parameters.digest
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


def _rules(rules: list[tuple[Tool | str, Condition | None]]) -> list[tuple[str, str]]:
    """Without their order, and without the conditions' spacing and style of quotes."""
    written = {
        (tool if isinstance(tool, str) else tool.name, ast.unparse(rule.expression) if rule else "")
        for tool, rule in rules
    }
    return sorted(written)
