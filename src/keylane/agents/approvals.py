"""Why a call must wait for approval: an agent's rules cover it, or it may repeat an effect."""

from collections.abc import Iterator
from typing import Any

from keylane.agents.arguments import as_shown
from keylane.agents.callables import Invocation
from keylane.agents.defaults import defaults_of
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal import ledger
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder, answering
from keylane.journal.values import comparable
from keylane.project.conditions import Condition, ConditionError
from keylane.project.fields.mcp import is_among
from keylane.project.model import Agent
from keylane.project.tools import Tool


def for_the_ledger(record: Record, call: Invocation, agent: Agent) -> str | None:
    tool, request = call.tool, call.request
    if record.inherited_at:
        if later := ledger.substitutes(record, ledger.earlier_call(record, request)):
            return (
                f"In an earlier run or plan this call to {tool.name} failed, and a call to "
                f"{later[0].asked.name} may have taken its place. Make it again?"
                + (" If not, it fails as it did then." if call.typed else "")
            )
        if call.typed and ledger.stale_call(record, request):
            return (
                f"An earlier run or plan made this very call to {tool.name}, after an effect that "
                "was undone. Make it again? If not, the run takes that call's outcome."
            )
        if ledger.is_another_call(record, request):
            return f"An earlier run or plan already called {tool.name}. This is a new call."
        is_work = call.typed and not (tool.declaration.read_only or tool.undoes)
        if is_work and (effects := ledger.bypassed(record, request, agent.tool_names)):
            return (
                f"An earlier run or plan called {effects[0].asked.name}, and this one goes on "
                f"without its result. Allow {tool.name} and the writes that follow, though one of "
                "them may do the same again?"
            )
    harmless = tool.is_harmless_to_repeat
    if repeats_after_a_restart(record, call):
        return f"Before a restart, this very call to {tool.name} was made. Make it again?"
    if record.interrupted and not harmless and ledger.passes_an_interrupted_write(record, request):
        return (
            f"Before a restart, {tool.name} was called for some of these events, with other "
            "arguments. Allow this call, though it may do the same again?"
        )
    if (
        call.typed
        and record.has_doubts
        and not harmless
        and ledger.repeats_a_doubt(record, request)
    ):
        return f"The same call to {tool.name} may have happened already. Make it again?"
    return None


def repeats_after_a_restart(record: Record, call: Invocation) -> bool:
    """Only a person can tell whether a model means the write that was made, or another like it."""
    by_a_model = record.interrupted and answering.get()
    return bool(by_a_model) and ledger.repeats_an_interrupted_write(record, call.request)


def go_on_without(recorder: Recorder, call: Invocation, agent: Agent, decision: e.Decision) -> bool:
    """A call that may not be repeated raises its earlier failure, or takes its earlier result."""
    record, request = recorder.record, call.request
    earlier = ledger.earlier_call(record, request)
    if not ledger.substitutes(record, earlier):
        if stale := ledger.stale_call(record, request):
            earlier = stale if decision.outcome == "rejected" else None
        elif earlier and not ledger.bypassed(record, request, agent.tool_names):
            earlier = None
    if not earlier:
        return False
    if earlier.effect != "verified":
        raise StepFailed(f"{call.tool.name} failed: {earlier.error}")
    recorder.add(e.Reviewed(recorder.stamp(), stand=(earlier.asked.operation_id or "",)))
    return True


def for_the_rules(agent: Agent, call: Invocation, context: dict[str, Any]) -> str | None:
    assert agent.spec.approval
    if needs_approval(agent, call.tool, call.request.arguments(), context):
        return agent.spec.approval.message or f"Allow {call.tool.name}?"
    if call.opaque:
        return (
            f"No rule can name {call.tool.name}, and it may call a tool that needs approval. Allow "
            "it? To be asked by the rules alone, give run.call a top-level function or its partial."
        )
    return None


def detail_of(message: str, call: Invocation | None) -> dict[str, Any]:
    """What an approver is shown."""
    name, arguments = (call.tool.name, as_shown(call)) if call else (None, None)
    detail = {"message": message, "tool": name, "arguments": arguments}
    if defaults := defaults_of(call) if call else {}:
        detail["defaults"] = defaults
    return detail


def needs_approval(
    agent: Agent, tool: Tool, arguments: dict[str, Any], context: dict[str, Any]
) -> bool:
    """A rule for a function holds for its partials and wrappers too."""
    return any(
        condition is None or _may_hold(condition, gated, preset | arguments, context)
        for name, preset in tool.behind
        for gated, condition in agent.approval_rules
        if _covers(gated, name, tool, preset | arguments)
    )


def has_rule(agent: Agent, tool: Tool, arguments: dict[str, Any]) -> bool:
    """Whatever its condition says."""
    return any(
        _covers(gated, name, tool, preset | arguments)
        for name, preset in tool.behind
        for gated, _ in agent.approval_rules
    )


def _covers(gated: Tool | str, name: str, tool: Tool, arguments: dict[str, Any]) -> bool:
    """A rule is text for a built-in tool, and for an MCP server's, where it may be a wildcard."""
    if isinstance(gated, str):
        return is_among(name, [gated]) if tool.in_worker else name == gated
    return name in _names(gated, arguments)


def _names(gated: Tool, arguments: dict[str, Any]) -> Iterator[str]:
    yield gated.name
    # A partial of a partial has forgotten the one that the rule names.
    for name, preset in gated.behind:
        if preset and all(arguments.get(each) == value for each, value in preset.items()):
            yield name


def _may_hold(
    condition: Condition, gated: Tool | str, arguments: dict[str, Any], context: dict[str, Any]
) -> bool:
    def holds(given: dict[str, Any]) -> bool:
        return condition.holds(param=comparable(given), context=comparable(context))

    try:
        if holds(arguments):
            return True
        # A model may send "true" for a bool, and the tool would then be given True.
        return isinstance(gated, Tool) and holds(gated.parameters.convert(arguments, []))
    except (ConditionError, TypeError, ValueError):
        return True
