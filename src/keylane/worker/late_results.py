"""A worker that has lost its lease may do one thing more: say how its own calls ended."""

import asyncio

from keylane.agents.context import Context
from keylane.calls.call import Call
from keylane.calls.transport import Unsent
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal.changes import as_text
from keylane.journal.receipts import effect_receipt
from keylane.journal.recorder import OPERATOR
from keylane.store.outbox import outbox_record
from keylane.store.pool import Queries


class LateResults:
    def __init__(self, pool: Queries) -> None:
        self._pool = pool
        self._offers: set[asyncio.Future[None]] = set()

    def offer(self, steps: list[Step]) -> None:
        """The result of each step's latest attempt to write, now or when it returns."""
        for call, step in {step.write: step for step in steps if step.write}.items():
            self.expect(asyncio.create_task(self._offer(step, step.state.attempt_token, call)))

    def expect(self, offer: asyncio.Future[None]) -> None:
        self._offers.add(offer)
        offer.add_done_callback(self._offers.discard)

    async def wait(self, seconds: float | None) -> None:
        """Until every call has ended and its result is stored, or for that long."""
        if self._offers:
            await asyncio.wait(self._offers, timeout=seconds)

    async def _offer(self, step: Step, token: str, call: Call) -> None:
        await call.wait()
        if call.failed or type(call.value) is Unsent:
            return
        state, now = step.state, step.host.now()
        erased = await self._pool.query("is_erased", run_id=step.recorder.record.event.run_id)
        value, context = e.NOTHING, None
        try:
            if not erased:
                value = await step.values.store(call.value, "the result", exact=step.exact_return)
                given = (step.keywords or {}).get("context")
                context = await given.stored(step.values) if isinstance(given, Context) else None
        except StepFailed:  # a result that cannot be stored leaves the effect unknown
            return
        opened = e.Opened(now, state.asked.step, token, "effect", OPERATOR, None)
        operation_id, detail = state.asked.operation_id or "", step.recorder.effect_detail(state)
        if erased:
            detail = {"target": state.asked.name, "request": None, "error": None}
        wait = step.recorder.wait_row(opened, operation_id, detail, state.origin)
        by = f"worker {step.host.worker}"
        decision = e.Decision(v=1, outcome="returned", by=by, at=now, value=value, context=context)
        wait.decision = as_text(decision)
        fields = {"operation_id": wait.name, "target": state.asked.name, "evidence": "returned"}
        receipt = effect_receipt(wait.agent, wait.run_id, now, state="verified", **fields)
        await self._pool.query("settle_late", wait=as_text(wait), record=outbox_record([receipt]))
