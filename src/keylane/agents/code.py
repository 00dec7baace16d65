"""A run's code, whatever the agent's type: guardrails and middleware around the type's work."""

from collections.abc import Coroutine
from functools import partial
from typing import Any

from keylane.agents.callables import Invocation
from keylane.agents.guardrails.guard import Guard
from keylane.agents.llm.decided import take_over
from keylane.agents.llm.loop import converse
from keylane.agents.payloads import note_secrets, payload_for
from keylane.agents.run import Run
from keylane.agents.steps import Steps
from keylane.engine.execution import Execution
from keylane.engine.kept_state.keeping import key_path
from keylane.engine.state.run_state import RunState
from keylane.errors import Rejected, StopProcessing
from keylane.journal.guardrails import Finding
from keylane.journal.record import payload_argument
from keylane.journal.recorder import within
from keylane.journal.values import decode, encode
from keylane.project.model import Agent


class _Blocked(Exception):
    """It ends the sequences that the agent is within. Its argument is the run's response."""


async def run_agent(execution: Execution) -> Any:
    payload, stopped = bytes(execution.record.payload), False
    guards: list[Guard] = []  # of the agents that have yet to answer, the outermost first
    execution.replay.on_stop = partial(_on_stop, guards)
    if execution.agent.spec.state:
        secrets = execution.values.secrets
        execution.replay.state = RunState(execution.record, secrets, key_path(execution))
    try:
        output = await _run(execution, execution.agent, payload, guards)
    except StopProcessing as stop:
        output, stopped = stop.response, True
        execution.recorder.unpublished = not stop.publish_outbound
    except _Blocked as blocked:
        [output] = blocked.args
    if stopped:
        output = await _after_stop(guards, output)
    if execution.record.has_predecessor:
        steps = Steps(execution, execution.agent, payload)
        await steps.review_standing(None)
        await steps.review_state(at_end=True)
    return output


def _on_stop(guards: list[Guard], response: Any) -> Coroutine[Any, Any, Any] | None:
    has_more = any(it.steps.replay.upcoming() or it.checks_output for it in guards)
    if guards and (state := guards[0].steps.replay.state) and state.doubts:
        return _after_review(guards, response)
    return _after_stop(guards, response) if has_more else None


async def _after_review(guards: list[Guard], response: Any) -> Any:
    await guards[0].steps.review_state()
    return await _after_stop(guards, response)


async def _after_stop(guards: list[Guard], response: Any) -> Any:
    """It skips middleware, but not guardrails: a tool's response can leak as well as a model's."""
    for guard in reversed(guards):
        response = await guard.check_output(response)
        if guard.block:
            break
    return response


async def _run(
    execution: Execution,
    agent: Agent,
    payload: bytes,
    guards: list[Guard],
    whole: bytes | None = None,
) -> Any:
    """`whole` is the payload as it was before a sequence's guardrails redacted it."""
    outer = tuple(it.steps.agent for it in reversed(guards))
    steps = Steps(execution, agent, whole or payload, outer)
    steps.input = payload
    guards.append(guard := Guard(steps))
    given: Any
    if decided := execution.record.event.decided:
        given = await take_over(steps, decided)
    else:
        await guard.check_input()
        given = None if guard.block else await _before(steps, guard)
    if guard.block:
        raise _Blocked(await _rejection(steps, guard.block))
    if agent.spec.type == "llm":
        response = await _converse(steps, guard, given)
    else:
        response = await _work(steps, given, guards)
    response = await guard.check_output(await _after(steps, response))
    if guard.block:
        raise _Blocked(response)
    guards.pop()
    return response


async def _before(steps: Steps, guard: Guard) -> Any:
    """The content for a model, or the payload's JSON for any other agent."""
    content, middleware = None, steps.agent.middleware_before
    if steps.takes("before", middleware):
        content = await steps.hook("before", middleware, steps.content())
    if steps.agent.spec.type == "llm":
        given = content or steps.content()
        return await guard.rescan(lambda: given, bool(content) or steps.shows_origin) or given
    payload = _as_payload(content) if content else steps.input
    left = await guard.rescan(lambda: decode(payload), bool(content))
    return encode(left, "the payload") if left else payload


async def _after(steps: Steps, response: Any, wanted: bool = True) -> Any:
    middleware = steps.agent.middleware_after
    if not steps.takes("after", wanted and middleware):
        return response
    changed = await steps.hook("after", middleware, response)
    return response if changed is None else changed


async def _rejection(steps: Steps, block: Finding) -> Any:
    try:
        with steps.replay.raising_stops():
            return await _after(steps, block.message, block.run_after)
    except StopProcessing as stop:
        return stop.response


async def _converse(steps: Steps, guard: Guard, content: Any) -> Any:
    """With output guardrails, the turn is saved after them. Otherwise it is before `after`."""
    chat = await converse(steps, content)
    if guard.checks_output or steps.takes("after", False):
        guard.chat = chat
    else:
        await chat.save()
    if chat.stopped:
        raise StopProcessing(chat.response)
    return chat.response


async def _work(steps: Steps, payload: bytes, guards: list[Guard]) -> Any:
    agent = steps.agent
    if agent.workflow:
        given = payload_for(steps.execution, agent, payload)
        return await agent.workflow(Run(steps), given)
    if agent.tool:
        note_secrets(steps.execution, agent, payload)
        call = Invocation.of_json(agent.tool, payload_argument(payload))
        passed_on = steps.outer or steps.execution.record.event.parent
        try:
            return await steps.call(call._replace(passed_on=True) if passed_on else call)
        except Rejected as rejection:
            if agent.spec.approval and agent.spec.approval.on_rejection == "continue":
                raise StopProcessing({"rejected": str(rejection)}) from None
            raise
    only_redacted = steps.input != steps.payload and decode(payload) == decode(steps.input)
    output, whole = None, steps.payload if only_redacted else None
    outer = within.get()
    for place, member in enumerate(agent.members):
        within.set((*outer, f"{place} {member.name}"))
        output = await _run(steps.execution, member, payload, guards, whole)
        payload, whole = _wrapped(output), None
    within.set(outer)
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
