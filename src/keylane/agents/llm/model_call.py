"""A model call: as many requests as its attempts, repair and fallback take, each one a step.

A step's outcome holds the action that follows it. So a replay takes the same path whatever the
settings have become, and stores no request: each is made afresh from the replies before it.
"""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import structs

from keylane.agents.llm.cost import OverBudget
from keylane.agents.llm.output_schema import Misfit, misfit_of
from keylane.agents.llm.sending import send
from keylane.agents.steps import Steps
from keylane.clock import SECOND
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal.conversation.replies import FailedAttempt, ModelAnswer, NextAction
from keylane.journal.effects import backoff
from keylane.journal.values import decode
from keylane.messages.conversations import Fault, Message, Reply, Request

MAX_RETRY_AFTER = 86400  # seconds
_NOT_REPAIRED = " (the summary failed, or nothing was older than `keep_recent_messages`)"
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class ModelCall:
    """`compose` makes the request, and `accept` turns an answer into what the journal keeps.

    A `model` is asked in place of the agent's own, and has no fallback.
    """

    def __init__(
        self,
        steps: Steps,
        compose: Callable[[Step, bool], Awaitable[Request]],
        accept: Callable[[Request, ModelAnswer], object],
        repair: Callable[[], Awaitable[bool]] | None = None,
        question: Message | None = None,
        model: str | None = None,
    ) -> None:
        self._steps = steps
        self._spec = steps.agent.spec
        self._model = model or self._spec.model
        self._fallback = None if model else self._spec.fallback_model
        self._compose = compose
        self._accept = accept
        self._repair = repair
        self._question = question  # until it is stored, with the first outcome
        self._may_repair = bool(repair and self._spec.context_compression)
        self._on_fallback = False
        self._failures = 0  # of the model that is being asked
        self._last_failure: FailedAttempt | None = None
        self._correction: list[Message] = []

    async def make(self, name: str = "", request: str | None = None) -> Any:
        """Returns what `accept` gave, as JSON, or raises `StepFailed`, such as `OverBudget`."""
        errors = []
        while True:
            ask = self._steps.replay.ask
            outcome = await ask("model", name, self._perform, request, reports=bool(request))
            if not (isinstance(outcome, dict) and outcome.get("type") == "setback"):
                return outcome
            self._question = None
            failure = self._last_failure = msgspec.convert(outcome, FailedAttempt)
            if failure.over_budget:
                raise OverBudget(failure.error)
            self._correction = failure.correction or self._correction
            if failure.repair and self._repair:
                self._may_repair = False
                if await self._repair():
                    continue
            if failure.then != "retry":
                errors.append(failure.error + _NOT_REPAIRED * failure.repair)
            if failure.then == "fail":
                raise StepFailed("; then ".join(errors))
            if failure.then == "fallback":
                self._on_fallback, self._failures = True, 0
            else:
                self._failures += 1

    async def _perform(self, step: Step) -> object:
        model = (self._on_fallback and self._fallback) or self._model
        assert model
        failure = self._last_failure
        if failure and failure.not_before:
            await step.back_off(failure.not_before)
        await step.boundary()
        request = await self._compose(step, bool(self._failures or self._on_fallback))
        request = structs.replace(request, messages=[*request.messages, *self._correction])
        try:
            fallback = None if self._on_fallback else self._fallback
            reply = await send(step, self._steps, model, request, fallback)
        except OverBudget as over:
            step.reports = False
            shown = over.reply and structs.replace(over.reply, native=None)
            return FailedAttempt(
                str(over), "fail", over_budget=True, reply=shown, question=self._question
            )
        fault, correction = reply.fault, []
        if message := reply.message:
            try:
                answer = _answer(model, request, message, reply)
                kept = self._accept(request, structs.replace(answer, question=self._question))
                return await kept if inspect.isawaitable(kept) else kept
            except _InvalidOutput as error:
                public, told = error.args
                fault = Fault("invalid", f"its reply does not fit the output schema: {public}")
                again = f"That does not fit the JSON Schema: {told}. Reply with the JSON alone."
                correction = [message, Message("user", again)]
        assert fault
        step.reports = False  # a failure is no progress
        now, left = step.host.now(), step.execution.time_left()
        took = (step.usage and step.usage.seconds) or 0
        action, delay, remark = self._next_action(fault, took, left)
        repair = fault.kind == "overflow" and self._may_repair
        return FailedAttempt(
            error=f"{model} failed: {fault.error.rstrip('.')}{'' if repair else remark}",
            then=action,
            repair=repair,
            not_before=now + int(delay * SECOND) if delay else None,
            correction=correction,
            kind=fault.kind,
            question=self._question,
        )

    def _next_action(
        self, fault: Fault, took: float, left: float | None
    ) -> tuple[NextAction, float, str]:
        """The action, the seconds to wait first, and a remark for the error if it is the last."""
        spec, failures = self._spec, self._failures + 1
        options = spec.retry_options
        if self._fallback and not self._on_fallback:
            return "fallback", 0, ""
        if fault.kind == "overflow":
            advice = "Compression could not make it fit"
            if not self._repair:
                advice = "Shorten the prompt"
            elif not spec.context_compression:
                advice = "Set `context_compression` to have the conversation summarised"
            return "fail", 0, f". {advice}."
        if fault.kind in ("permanent", "filtered"):
            return "fail", 0, ""
        if failures >= options.attempts:
            return "fail", 0, f" (attempt {failures} of {options.attempts})"
        delay = 0.0
        if fault.kind != "invalid":  # the model is told what was wrong, so waiting adds nothing
            retry_after = min(fault.retry_after or 0, MAX_RETRY_AFTER)
            delay = backoff(failures, options.initial_delay, options.max_delay, retry_after)
        if left is not None and delay + took >= left:
            return "fail", 0, " (no time was left for another attempt)"
        return "retry", delay, ""


def _answer(model: str, request: Request, message: Message, reply: Reply) -> ModelAnswer:
    answer = ModelAnswer(model, message, reply.usage.input_tokens)
    if request.output_schema is None or message.calls:
        return answer
    output = _parse_output(message.text, request.output_schema)
    return structs.replace(answer, output=output, parsed=True)


class _InvalidOutput(Exception):
    """Its arguments are those of a `Misfit`."""


def _parse_output(text: str, schema: dict[str, Any]) -> Any:
    fenced = _FENCED.fullmatch(text.strip())
    try:
        output = decode(fenced[1] if fenced else text)
        misfit = misfit_of(output, schema)
    except (ValueError, RecursionError):
        misfit = Misfit("it is not JSON", "it is not JSON")
    if misfit:
        raise _InvalidOutput(*misfit)
    return output
