"""A model call: as many requests as its attempts, repair and fallback take, each one a step.

A step's outcome holds the move that follows it. So a replay takes the same path whatever the
settings have become, and stores no request: each is made afresh from the replies before it.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct, structs

from keylane import metrics
from keylane.agents.llm.attempts import Move, Tries, next_move
from keylane.agents.llm.output import InvalidOutput, parse_output
from keylane.agents.steps import Steps
from keylane.clock import SECOND
from keylane.engine.step import Abandoned, CutOff, Step
from keylane.errors import StepFailed
from keylane.journal.values import digest
from keylane.messages.conversations import Fault, Message, Reply, Request

_NOT_REPAIRED = " (the summary failed, or nothing was older than `keep_recent_messages`)"


class Answer(Struct, frozen=True, omit_defaults=True, tag="answer"):
    model: str
    message: Message
    prompt_tokens: int = 0
    output: Any = None  # the parsed text, under an output schema
    parsed: bool = False
    refusals: dict[str, str] = {}  # why a tool call is not to be made, by its id


class Setback(Struct, frozen=True, omit_defaults=True, tag="setback"):
    error: str
    then: Move  # unless a repair succeeds
    repair: bool = False
    not_before: int | None = None
    correction: list[Message] = []  # an invalid reply, and what was wrong with it


async def send(step: Step, steps: Steps, model: str, request: Request) -> Reply:
    """Make one request, and count its tokens."""
    await step.boundary()
    timeout = steps.agent.spec.retry_options.attempt_timeout
    try:
        reply: Reply = await step.invoke(
            step.host.models.request, (model, request), timeout=timeout
        )
    except CutOff as cut:
        if step.abandoned:
            raise Abandoned from None
        return Reply(fault=Fault("transient", str(cut)))
    step.usage = reply.usage
    metrics.TOKENS.labels(steps.agent.name, "input").inc(max(reply.usage.input_tokens, 0))
    metrics.TOKENS.labels(steps.agent.name, "output").inc(max(reply.usage.output_tokens, 0))
    return reply


class ModelCall:
    """`compose` makes the request, and `accept` turns an answer into what the journal keeps."""

    def __init__(
        self,
        steps: Steps,
        compose: Callable[[Step, bool], Awaitable[Request]],
        accept: Callable[[Request, Answer], object],
        repair: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        self._steps = steps
        self._spec = steps.agent.spec
        self._compose = compose
        self._accept = accept
        self._repair = repair
        self._tries = Tries(may_repair=bool(repair and self._spec.context_compression))
        self._setback: Setback | None = None
        self._correction: list[Message] = []

    async def make(self, name: str = "", request: str | None = None) -> Any:
        """Returns what `accept` gave, as JSON, or raises `StepFailed`."""
        errors = []
        while True:
            ask = self._steps.replay.ask
            outcome = await ask("model", name, self._perform, request, reports=bool(request))
            if not (isinstance(outcome, dict) and outcome.get("type") == "setback"):
                return outcome
            setback = self._setback = msgspec.convert(outcome, Setback)
            self._correction = setback.correction or self._correction
            if setback.repair and self._repair:
                self._tries = structs.replace(self._tries, may_repair=False)
                if await self._repair():
                    continue
            if setback.then != "retry":
                errors.append(setback.error + _NOT_REPAIRED * setback.repair)
            if setback.then == "fail":
                raise StepFailed("; then ".join(errors))
            self._tries = self._tries.after(setback.then)

    async def _perform(self, step: Step) -> object:
        setback, model = self._setback, self._tries.model(self._spec)
        if setback and setback.not_before:
            name = f"{step.recorder.record.seed}/{step.state.asked.at}"
            await step.pause(f"{digest(name.encode())}.backoff", "backoff", setback.not_before)
        await step.boundary()
        request = await self._compose(step, bool(self._tries.failures or self._tries.on_fallback))
        request = structs.replace(request, messages=[*request.messages, *self._correction])
        began = step.host.now()
        reply = await send(step, self._steps, model, request)
        fault, correction = reply.fault, []
        if message := reply.message:
            try:
                return self._accept(request, _answer(model, request, message, reply))
            except InvalidOutput as error:
                fault = Fault("invalid", f"its reply does not fit the output schema: {error}")
                again = f"That does not fit the JSON Schema: {error}. Reply with the JSON alone."
                correction = [message, Message("user", again)]
        assert fault
        step.reports = False  # a failure is no progress
        now, left = step.host.now(), step.execution.time_left()
        move, delay, remark = next_move(
            self._spec, self._tries, fault, (now - began) / SECOND, left
        )
        repair = fault.kind == "overflow" and self._tries.may_repair
        return Setback(
            error=f"{model} failed: {fault.error.rstrip('.')}{'' if repair else remark}",
            then=move,
            repair=repair,
            not_before=now + int(delay * SECOND) if delay else None,
            correction=correction,
        )


def _answer(model: str, request: Request, message: Message, reply: Reply) -> Answer:
    answer = Answer(model, message, reply.usage.input_tokens)
    if request.output_schema is None or message.calls:
        return answer
    output = parse_output(message.text, request.output_schema)
    return structs.replace(answer, output=output, parsed=True)
