"""The steps of middleware and of hooks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import msgspec

from keylane.agents.content import with_bytes
from keylane.agents.context import Context
from keylane.agents.triggers.by_code import CallTriggers
from keylane.engine.execution import Execution
from keylane.engine.replay import Replay
from keylane.engine.step import Abandoned, CutOff, Step
from keylane.errors import AbortTool, StepFailed, StopProcessing
from keylane.journal.failures import describe
from keylane.journal.values import arguments_digest, as_json, decode, encode
from keylane.project.model import Agent
from keylane.project.tools import Function

HOOK_NAMES = {
    "before": "the `before` middleware",
    "after": "the `after` middleware",
    "before_tool": "the `before` hook",
    "after_tool": "the `after` hook",
}


class Owner(Protocol):
    """One agent's `Steps`."""

    execution: Execution
    replay: Replay
    agent: Agent
    name: str
    triggers_before: Callable[[Step], CallTriggers] | None  # of its `before` middleware

    def context(self) -> Context: ...

    def content(self) -> dict[str, Any]: ...


def ask(steps: Owner, kind: str, function: Function | None, *arguments: Any) -> asyncio.Future[Any]:
    """Middleware or a hook, as a step. It is not retried, but runs again if cut off."""
    exact = bool(steps.agent.workflow) and kind.endswith("_tool")
    what = f"the input of {HOOK_NAMES[kind]}"
    given = arguments if exact else decode(encode(arguments, what))

    about = arguments_digest(as_json(given[:2])) if kind.endswith("_tool") else None
    triggers = partial(CallTriggers, steps.execution, steps.replay.nth(kind, steps.name, about))
    if kind == "before":
        steps.triggers_before = triggers

    async def perform(step: Step) -> Any:
        step.new_triggers = triggers
        values, context, step.exact = deepcopy(given), steps.context(), exact
        if kind == "before":
            values = [with_bytes(values[0])]
        if kind == "after":
            used = msgspec.to_builtins(step.recorder.record.usage)
            context.offer(token_usage=used, duration_ms=steps.execution.spent() // 1000)
        try:
            if kind == "after" and steps.agent.after_takes_text and type(values[0]) is not str:
                text = encode(values[0], what).decode()
                return _from_text(await _invoke(step, kind, function, (text, context)), text)
            result = await _invoke(step, kind, function, (*values, context))
        finally:
            step.context = await context.stored(step.values)
        # `before` middleware may change the content in place, and return nothing.
        return values[0] if result is None and kind == "before" else result

    return steps.replay.ask(kind, steps.name, perform)


async def _invoke(
    step: Step, kind: str, function: Function | None, arguments: tuple[Any, ...]
) -> Any:
    if not function:  # a deploy has removed it
        return None
    try:
        return await step.invoke(function, arguments)
    except (StopProcessing, Abandoned):
        raise
    except CutOff:  # unless the run is ending, it is about to be resumed from its record
        await step.boundary()
        return await _invoke(step, kind, function, arguments)
    except Exception as error:
        if isinstance(error, AbortTool) and kind == "before_tool":
            raise
        hint = _text_hint(error, arguments[0]) if kind == "after" else ""
        raise StepFailed(f"{HOOK_NAMES[kind]} failed: {describe(error)}{hint}") from None


async def rerun_middleware(steps: Owner, step: Step, context: Context | None) -> None:
    """Before a retry. It can renew the context, but the call keeps its arguments."""
    if steps.agent.spec.retry_options.rerun_middleware:
        context = steps.context() if context is None else context
        context.offer(retry_attempt=step.state.attempts)
        arguments = with_bytes(steps.content()), context
        own, step.new_triggers = step.new_triggers, steps.triggers_before
        try:
            await _invoke(step, "before", steps.agent.middleware_before, arguments)
        finally:
            step.new_triggers = own
        context.forget_state_change()  # it has had its turn at that


def _from_text(result: Any, given: str) -> Any:
    """What `after` middleware has made of a value's JSON. None keeps the value."""
    if not isinstance(result, str):
        return result
    if result == given:
        return None
    with suppress(ValueError):
        if isinstance(value := decode(result), dict | list):
            return value
    return result


def _text_hint(error: Exception, response: Any) -> str:
    if isinstance(response, str):
        return ""
    if isinstance(error, AttributeError):
        expects_text = error.obj is response and hasattr(str, error.name or "")
    else:
        expects_text = isinstance(error, TypeError) and "must be str" in str(error)
    return ". To get the response as JSON text, write `response: str`" if expects_text else ""
