"""A run's code, whatever the agent's type: middleware around the type's own work."""

from typing import Any

from keylane.agents.callables import Invocation
from keylane.agents.llm.loop import converse
from keylane.agents.payloads import note_secrets, payload_for
from keylane.agents.run import Run
from keylane.agents.steps import Steps
from keylane.engine.execution import Execution
from keylane.errors import Rejected, StopProcessing
from keylane.journal.record import payload_argument
from keylane.journal.values import decode, encode
from keylane.project.model import Agent


async def run_agent(execution: Execution) -> Any:
    payload = bytes(execution.record.admission.payload)
    try:
        output = await _run(execution, execution.agent, payload)
    except StopProcessing as stop:
        output = stop.response
    if execution.record.inherited_at:
        await Steps(execution, execution.agent, payload).review_standing(None)
    return output


async def _run(
    execution: Execution, agent: Agent, payload: bytes, outer: tuple[Agent, ...] = ()
) -> Any:
    steps = Steps(execution, agent, payload, outer)
    content = None
    if steps.takes("before", agent.middleware_before):
        content = await steps.hook("before", agent.middleware_before, steps.content())
    if agent.spec.type == "llm":
        response = await converse(steps, content or steps.content())
    else:
        response = await _work(steps, _as_payload(content) if content else payload)
    if steps.takes("after", agent.middleware_after):
        changed = await steps.hook("after", agent.middleware_after, response)
        return response if changed is None else changed
    return response


async def _work(steps: Steps, payload: bytes) -> Any:
    agent = steps.agent
    if agent.workflow:
        given = payload_for(steps.execution, agent, payload)
        return await agent.workflow(Run(steps), given)
    if agent.tool:
        note_secrets(steps.execution, agent, payload)
        try:
            return await steps.call(Invocation.of_json(agent.tool, payload_argument(payload)))
        except Rejected as rejection:
            if agent.spec.approval and agent.spec.approval.on_rejection == "continue":
                raise StopProcessing({"rejected": str(rejection)}) from None
            raise
    output = None
    for member in agent.members:
        output = await _run(steps.execution, member, payload, (agent, *steps.outer))
        payload = _wrapped(output)
    return output


def _wrapped(value: Any) -> bytes:
    """As with an event, an object is the payload and anything else goes under `message`."""
    output = decode(encode(value, "the output"))
    return encode(output if isinstance(output, dict) else {"message": output}, "the output")


def _as_payload(content: Any) -> bytes:
    """The payload, as middleware has left it in the content's text."""
    try:
        text = "\n".join(part["text"] for part in content["parts"] if "text" in part)
    except (TypeError, KeyError):
        raise TypeError(
            'middleware must return the content, {"role": ..., "parts": [{"text": ...}]}, or None'
        ) from None
    try:
        return _wrapped(decode(text))
    except ValueError:
        return _wrapped(text)
