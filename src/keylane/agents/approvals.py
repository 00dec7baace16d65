"""Whether an agent's approval rules cover a call, however the function was handed over."""

from collections.abc import Iterator
from typing import Any

from keylane.journal.values import comparable
from keylane.project.conditions import Condition, ConditionError
from keylane.project.model import Agent
from keylane.project.tools import Tool


def needs_approval(
    agent: Agent, tool: Tool, arguments: dict[str, Any], context: dict[str, Any]
) -> bool:
    """A rule for a function holds for its partials and wrappers too."""
    return any(
        condition is None or _may_hold(condition, gated, preset | arguments, context)
        for name, preset in tool.behind
        for gated, condition in agent.approval_rules
        if name in _names(gated, preset | arguments)
    )


def _names(gated: Tool | str, arguments: dict[str, Any]) -> Iterator[str]:
    if isinstance(gated, str):
        yield gated
        return
    yield gated.name
    # A partial of a partial has forgotten the one that the rule names.
    for name, preset in gated.behind:
        if preset and all(arguments.get(each) == value for each, value in preset.items()):
            yield name


def _may_hold(
    condition: Condition, gated: Tool | str, arguments: dict[str, Any], context: dict[str, Any]
) -> bool:
    def holds(given: dict[str, Any]) -> bool:
        return condition.holds(param=comparable(given), context=context)

    try:
        if holds(arguments):
            return True
        # A model may send "true" for a bool, and the tool would then be given True.
        return isinstance(gated, Tool) and holds(gated.parameters.convert(arguments, []))
    except (ConditionError, TypeError, ValueError):
        return True
