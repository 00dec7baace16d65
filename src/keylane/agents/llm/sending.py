"""One request to a model, within its provider's rate limit and pauses."""

import time
from contextlib import nullcontext, suppress

from keylane import metrics
from keylane.agents.llm.cost import check_limits, count
from keylane.agents.llm.providers import provider_of
from keylane.agents.steps import Steps
from keylane.calls.call import NotMade
from keylane.calls.limits import MAX_TRANSIT_SECONDS, Limit, transit
from keylane.engine.limits.turns import Paused, is_in_line, turn
from keylane.engine.step import Abandoned, CutOff, Step
from keylane.messages.conversations import Fault, Models, Reply, Request

# A longer Retry-After is a quota's, which may be one model's alone. It stops no other run.
MAX_PAUSE_SECONDS = 3600
MIN_PAUSE_SECONDS = 0.1
MAX_WAITS = 40  # of one request. More mean that it is the request that the provider will not take


async def send(
    step: Step, steps: Steps, model: str, request: Request, fallback: str | None = None
) -> Reply:
    """Make one request, and count its tokens. Raises `OverBudget`, before it or after.

    A request that meets a pause is made again after that, unless there is a `fallback` to ask.
    """
    elsewhere = bool(fallback and provider_of(fallback) != provider_of(model))
    while True:
        await step.boundary()
        check_limits(steps)
        limit = _limit_of(step.host.models, model)
        try:
            reply = await _request(step, steps, model, request, limit, elsewhere)
        except Paused:
            return Reply(fault=Fault("transient", "its provider has asked for a pause"))
        if reply and not (await _pauses(step, limit, reply.fault) and not fallback):
            break
    began = step.call and step.call.began_at
    step.usage = count(steps, model, reply, time.monotonic() - began if began else 0)
    check_limits(steps, reply.message)
    return reply


def _limit_of(models: Models, model: str) -> Limit:
    rate = models.rate(model)
    least = 0.25 if models.is_warm(model) else MAX_TRANSIT_SECONDS
    return Limit(f"provider {provider_of(model)}", rate, transit(rate, least))


async def _request(
    step: Step, steps: Steps, model: str, request: Request, limit: Limit, elsewhere: bool
) -> Reply | None:
    """None if it was not made."""
    host, timeout = step.host, steps.agent.spec.retry_options.attempt_timeout
    asks = limit.rate or is_in_line(step) or host.limits.may_be_paused(limit)
    with suppress(NotMade):
        async with turn(step, limit, unless_paused=elsewhere) if asks else nullcontext():
            arguments = model, steps.redactions.request(request)
            try:
                reply: Reply = await step.call_once(
                    host.models.request, arguments, {}, timeout, "read"
                )
            except CutOff as cut:
                if step.abandoned:
                    raise Abandoned from None
                return Reply(fault=Fault("transient", str(cut)))
        if reply.message and host.limits.may_be_paused(limit):
            host.limits.answered(limit)
        return reply
    return None


async def _pauses(step: Step, limit: Limit, fault: Fault | None) -> bool:
    """If the fault asks for a pause, hold every run's requests back. Says whether it has."""
    if not (fault and fault.too_many and fault.retry_after is not None):
        return False
    metrics.PROVIDER_PAUSES.labels(limit.name).inc()
    waits = (wait.opened for wait in step.recorder.record.waits.values())
    waited = sum(bool(wait.limit) and wait.step == step.state.asked.step for wait in waits)
    if waited >= MAX_WAITS or not fault.retry_after < MAX_PAUSE_SECONDS:
        return False
    return await step.host.limits.pause(limit, max(fault.retry_after, MIN_PAUSE_SECONDS))
