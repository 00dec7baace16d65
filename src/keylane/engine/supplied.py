"""A result that `reconcile` or an operator supplies, where the call's own was lost.

It is made to fit the tool's annotation. The call's context was lost with its result, so the fields
that the tool sets there are marked as lost unless they were supplied too.
"""

from typing import Any

import structlog
from msgspec import Raw

from keylane.engine.state.copies import STATE, with_state
from keylane.engine.step import Step
from keylane.errors import ArgumentError, StepFailed
from keylane.journal import entries as e
from keylane.journal.values import pack
from keylane.project.checks.state import may_change_state
from keylane.project.tools import Tool

LOST = "was lost with the result of"
GIVE_STATE = (
    "its change of the state was lost. Give the keys that it set there, as in --context "
    """'{"state": {"total": 3}}', or --context '{}' if it set none"""
)

log = structlog.get_logger()


async def as_annotated(step: Step, tool: Tool, result: e.Stored) -> e.Stored:
    """JSON as the type that the tool returns. Raises `ArgumentError`."""
    returns = tool.parameters.returns
    if not step.exact or result.exact or result.file or returns.takes_anything:
        return result
    if (value := step.values.load(await step.values.fetch(result))) is None:
        return result
    try:
        return await step.values.store_packed(pack(returns.convert(value), "it"), "it")
    except (ArgumentError, StepFailed) as error:
        if returns.is_json:
            return result
        raise ArgumentError(f"it is not what {tool.name} returns: {error}") from None


def lacks_state(step: Step, tool: Tool) -> bool:
    """Whether the call may have changed the key's state, and nobody has seen how."""
    returned = step.state.refuted or step.state.standing == "disputed"
    return bool(step.execution.agent.spec.state) and not returned and may_change_state(tool)


def fields_to_give(step: Step, tool: Tool) -> list[str]:
    """Of the context, by an operator who says that the call happened."""
    return sorted({*tool.context_fields[0], *[STATE] * lacks_state(step, tool)})


async def context_of(
    step: Step, tool: Tool, supplied: e.Stored | None, *, whole: bool
) -> tuple[e.Stored | None, tuple[str, ...]]:
    """What the call is known to have set, and the fields that are lost."""
    state, values, known = step.state, step.values, dict[str, Any]()
    for part in filter(None, (state.context, supplied)):
        known |= values.load(await values.fetch(part))
    fields, others = tool.context_fields
    if state.standing == "disputed":  # the call had returned, and its context was stored
        fields, others = list(state.lost), False
    if step.execution.agent.spec.state:
        known.pop(STATE, None)
        fields = [name for name in fields if name != STATE]
    lost = () if whole else tuple(name for name in fields if name not in known)
    if lost or (others and not (whole or supplied)):
        what = (
            f"The context's {', '.join(lost)}" if lost else "Any field that was set in the context"
        )
        text = f"{what} {LOST} {tool.name}. Set it in `reconcile`, or give --context."
        line = e.LogLine(step.host.now(), "warning", "keylane", text, state.asked.step)
        step.recorder.log.lines.append(line)
        log.warning("a call's context was lost", **step.recorder.log.ids, tool=tool.name)
    stored = await values.store(known, "the context", exact=True) if known else None
    change = next((part for part in (supplied, state.context) if part and part.state), None)
    return with_state(stored, change and e.Stored(Raw(b"{}"), state=change.state)), lost
