"""A worker that has lost its lease may do one thing more: say how its own calls ended."""

import asyncio
from contextlib import suppress

from keylane.errors import StepFailed
from keylane.runs import entries as e
from keylane.runs.calls import Call
from keylane.runs.recorder import OPERATOR
from keylane.runs.step import Step
from keylane.store.changes import as_text

_offers: set[asyncio.Task[None]] = set()


def offer_result(step: Step) -> None:
    """Of the step's latest attempt to write, now or when it returns."""
    if not (call := step.write):
        return

    def offer() -> None:
        if call.error is None:
            task = step.execution.loop.create_task(_offer(step, step.state.attempt_token, call))
            _offers.add(task)
            task.add_done_callback(_offers.discard)

    if call.done:
        offer()
    else:
        call.on_done = offer


async def _offer(step: Step, token: str, call: Call) -> None:
    state, now = step.state, step.host.now()
    with suppress(StepFailed):  # a result that cannot be stored leaves the effect unknown
        value = await step.execution.values.store(call.value, "the result")
        opened = e.Opened(now, state.asked.step, token, "effect", OPERATOR, None)
        operation_id, detail = state.asked.operation_id or "", step.recorder.effect_detail(state)
        wait = step.recorder.wait_row(opened, operation_id, detail, state.origin)
        by = f"worker {step.host.worker}"
        wait.decision = as_text(e.Decision(v=1, outcome="returned", by=by, at=now, value=value))
        step.host.settle_late(wait, state.asked.name)
