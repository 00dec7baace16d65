"""A tool call, and the moves between its phases. Each is stored before the run acts on it."""

from collections.abc import Callable
from typing import Any, Protocol

from keylane.clock import SECOND
from keylane.engine.step import Abandoned, Step
from keylane.engine.waits import MAX_WAIT_SECONDS
from keylane.errors import StepFailed, TransientError
from keylane.journal import effects
from keylane.journal import entries as e
from keylane.journal.failures import describe
from keylane.journal.ledger import unknown_calls
from keylane.messages.receipts import EffectState
from keylane.project.spec import AgentSpec
from keylane.project.tools import Safety, Tool


class Inputs(Protocol):
    """Makes the arguments afresh for each attempt, since a tool may change what it is given."""

    async def keywords(self, step: Step, function: Callable[..., Any]) -> dict[str, Any]:
        """For the tool or its `reconcile`. Raises `StepFailed` if the arguments do not fit."""

    async def request(self, step: Step) -> e.Stored | None: ...

    def context(self, step: Step) -> dict[str, Any]: ...

    async def keep_context(self, step: Step, keywords: dict[str, Any]) -> None: ...

    def release(self) -> None: ...


class ToolCall:
    def __init__(self, step: Step, tool: Tool, inputs: Inputs, spec: AgentSpec) -> None:
        self.step = step
        self.state = step.state
        self.recorder = step.recorder
        self.values = step.execution.values
        self.tool = tool
        self.declared = tool.declaration
        self.inputs = inputs
        self.spec = spec
        self.writes = not tool.declaration.read_only
        self.took = 0.0  # seconds, of the latest attempt

    async def keep(self, value: Any, evidence: str = "returned") -> e.Stored:
        try:
            return await self.values.store(value, f"the result of {self.tool.name}")
        except StepFailed as error:  # it did happen, and must not happen again
            self.verified(evidence, e.NOTHING, failure="failed", error=str(error))
            raise

    def took_effect(self, evidence: str, result: e.Stored) -> None:
        if self.declared.verify:
            self.recorder.advance(
                self.state,
                "returned",
                result=result,
                evidence=evidence,
                context=self.step.context,
            )
        else:
            self.verified(evidence, result)

    def verified(self, evidence: str, result: e.Stored, **ending: Any) -> None:
        state = self.state
        effect = "verified" if state.effect != "none" else None
        fields = {"evidence": evidence, "result": result, "context": self.step.context}
        self.recorder.advance(state, "verified", state=effect, **fields, **ending)

    def nothing_happened(self, error: Exception, before: EffectState) -> None:
        wish = getattr(error, "retry_after", None)
        wait = min(wish, MAX_WAIT_SECONDS) if isinstance(wish, int | float) and wish > 0 else 0
        self.recorder.advance(
            self.state,
            "refused" if isinstance(error, TransientError) else "denied",
            state=before if self.writes else None,
            error=describe(error),
            not_before=self.step.host.now() + int(wait * SECOND),
            counts=True,
        )

    def doubt(
        self,
        doubt: effects.Doubt,
        error: str,
        since: int | None = None,
        counts: bool | None = None,
        refuted: bool = False,
    ) -> None:
        """A crash uses none of the attempts: losing workers has a limit of its own."""
        state, host = self.state, self.step.host
        self.recorder.advance(
            state,
            doubt,
            state=None if self.safety() == "read_only" else "unknown",
            error=error,
            not_before=(since or host.now()) + self.settle_time(),
            refuted=refuted,
            counts=doubt == "raised" if counts is None else counts,
        )

    def safety(self) -> Safety:
        return effects.stricter(self.state.safety or "undeclared", self.declared.safety)

    def may_repeat(self) -> bool:
        return effects.REMEDIES[self.safety()]["cut_off"] == "again"

    def settle_time(self) -> int:
        declared, lease = (self.declared.settle, self.state.settle), self.step.host.lease_seconds
        return int(max(lease if seconds is None else seconds for seconds in declared) * SECOND)

    async def ask(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        timeout = self.declared.timeout or self.spec.timeout
        return await self.step.invoke(
            function, arguments, keywords, timeout=timeout, purpose="settle"
        )

    def retry(self, not_before: int | None = None) -> None:
        """Schedule another attempt, if the attempts and the run's time allow one."""
        state, options, now = self.state, self.spec.retry_options, self.step.host.now()
        if self.step.abandoned:
            raise Abandoned
        failed = f"{self.tool.name} failed: {state.error}"
        if state.failures >= options.attempts:
            raise StepFailed(f"{failed} (attempt {state.failures} of {options.attempts})")
        delay = 0.0
        if state.failures:
            wish = (not_before - now) / SECOND if not_before else None
            delay = effects.backoff(state.failures, options.initial_delay, options.max_delay, wish)
        checks = bool(self.declared.reconcile) + bool(self.declared.verify)
        needed = delay + (self.declared.timeout or self.took) + self.took * checks
        left = self.step.execution.time_left()
        if state.failures and left is not None and needed >= left:
            raise StepFailed(f"{failed} (no time was left for another attempt)")
        self.recorder.advance(state, "again", not_before=now + int(delay * SECOND))

    def unknown(self) -> StepFailed:
        failed = f"{self.tool.name} failed: {self.state.error}. {effects.NOT_RETRIED}"
        undeclared = self.declared.safety == "undeclared"
        return StepFailed(failed + effects.WHAT_TO_DECLARE if undeclared else failed)


async def await_resolution(step: Step, tool: str, request: str) -> object:
    """Wait until an operator has resolved those calls.

    If one of them had these very arguments and did happen, return its result, in a list.
    """
    recorder, values = step.recorder, step.execution.values
    results = []
    for call in unknown_calls(recorder.record, tool):
        decision = await step.decision(call.effect_token)
        recorder.close_wait(call.effect_token, decision)
        if decision.outcome == "not_happened":
            recorder.advance(call, "denied", state="none", evidence="operator")
        else:
            recorder.advance(
                call, "verified", state="verified", evidence="operator", result=decision.value
            )
    for call in recorder.record.steps:
        same = (call.asked.name, call.asked.digest) == (tool, request)
        if same and call.evidence == "operator" and call.effect == "verified":
            results = [values.load(await values.fetch(call.result))]
    return results
