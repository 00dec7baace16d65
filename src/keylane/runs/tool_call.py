"""A tool call as a step. Each phase is stored, so a resume carries on from where it stood."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import structlog

from keylane.clock import SECOND
from keylane.errors import PermanentError, StepFailed, StopProcessing, TransientError
from keylane.messages.receipts import EffectState
from keylane.project.spec import AgentSpec
from keylane.project.tools import Happened, NotHappened, Safety, Tool
from keylane.runs import effects
from keylane.runs import entries as e
from keylane.runs.failures import describe
from keylane.runs.step import Abandoned, CutOff, Step
from keylane.runs.waits import LONGEST_WAIT

log = structlog.get_logger()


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
        self._step = step
        self._state = step.state
        self._recorder = step.recorder
        self._values = step.execution.values
        self._tool = tool
        self._declared = tool.declaration
        self._inputs = inputs
        self._spec = spec
        self._writes = not tool.declaration.read_only
        self._took = 0.0  # seconds, of the latest attempt

    async def perform(self) -> e.Stored:
        state = self._state
        try:
            if state.phase == "attempted":
                self._doubt("cut_off", "its worker was lost", self._recorder.record.lost_at)
            while state.phase != "verified":
                match state.phase:
                    case "again" if state.effect == "unknown" and not self._may_repeat():
                        self._doubt("cut_off", "a deploy made its declaration stricter")
                    case "new" | "again":
                        await self._attempt()
                    case "returned":
                        await self._verify()
                    case "refused":
                        self._retry(state.not_before)
                    case "denied":
                        raise StepFailed(f"{self._tool.name} failed: {state.error}")
                    case "cut_off" | "raised":
                        await self._recover(state.phase)
            self._step.context = state.context
            if state.failure == "failed":
                raise StepFailed(state.error)
            result = await self._values.fetch(state.result)
            if state.failure == "stopped":
                raise StopProcessing(result)
            return result
        finally:
            self._inputs.release()

    async def _attempt(self) -> None:
        step, state, host = self._step, self._state, self._step.host
        if state.not_before:
            await step.pause(f"{state.effect_token}.backoff", "backoff", state.not_before)
        await step.boundary()
        keywords = await self._inputs.keywords(step, self._tool.function)
        request = None if state.attempts else await self._inputs.request(step)
        await step.boundary()
        # A refusal says nothing about an earlier attempt that is still in doubt.
        before = state.effect
        if state.origin and before == "unknown":
            self._recorder.close_doubt(state.effect_token, e.WITHDRAWN)
        self._recorder.advance(
            state,
            "attempted",
            state="attempted" if self._writes else None,
            safety=self._declared.safety,
            settle=self._declared.settle,
            request=request,
        )
        step.write = None
        began = host.now()
        try:
            value = await self._call(keywords)
        except StopProcessing as stop:
            self._verified("returned", await self._keep(stop.response), failure="stopped")
        except Abandoned:  # while the attempt was being stored, so the call was never made
            self._recorder.advance(state, "again", state=before if self._writes else None)
            raise
        except CutOff:
            pass
        except (TransientError, PermanentError) as error:
            self._nothing_happened(error, before)
        except Exception as error:
            self._doubt("raised", self._describe(error))
        else:
            await self._returned(value, keywords)
        self._took = (host.now() - began) / SECOND

    async def _call(self, keywords: dict[str, Any]) -> Any:
        step, timeout = self._step, self._declared.timeout
        purpose: Literal["read", "write"] = "write" if self._writes else "read"
        try:
            return await step.invoke(
                self._tool.function, (), keywords, timeout=timeout, purpose=purpose
            )
        except CutOff as cut:
            if self._writes:
                await step.linger(cut.call)
                if cut.call.error is None:
                    return cut.call.value
                if isinstance(cut.call.error, TransientError | PermanentError):
                    raise cut.call.error from None
            self._doubt("cut_off", str(cut), counts=True)
            raise

    async def _returned(self, value: Any, keywords: dict[str, Any]) -> None:
        result = await self._keep(value)
        try:
            await self._inputs.keep_context(self._step, keywords)
        finally:
            self._took_effect("returned", result)

    async def _keep(self, value: Any, evidence: str = "returned") -> e.Stored:
        try:
            return await self._values.store(value, f"the result of {self._tool.name}")
        except StepFailed as error:  # it did happen, and must not happen again
            self._verified(evidence, e.NOTHING, failure="failed", error=str(error))
            raise

    def _took_effect(self, evidence: str, result: e.Stored) -> None:
        if self._declared.verify:
            self._recorder.advance(
                self._state,
                "returned",
                result=result,
                evidence=evidence,
                context=self._step.context,
            )
        else:
            self._verified(evidence, result)

    def _verified(self, evidence: str, result: e.Stored, **ending: Any) -> None:
        state = self._state
        effect = "verified" if state.effect != "none" else None
        fields = {"evidence": evidence, "result": result, "context": self._step.context}
        self._recorder.advance(state, "verified", state=effect, **fields, **ending)

    async def _verify(self) -> None:
        state, verify = self._state, self._declared.verify
        evidence = "reconciled" if state.evidence == "reconciled" else "checked"
        if not verify:  # a deploy removed it
            self._verified(state.evidence or "returned", state.result)
            return
        await self._step.boundary(even_if_abandoned=True)
        result = self._values.load(await self._values.fetch(state.result))
        arguments = result, self._inputs.context(self._step)
        try:
            passed = await self._ask(verify, arguments, {})
            error = "its verify function says that the effect is not there"
        except Exception as problem:
            passed, error = False, f"its verify function failed: {self._describe(problem)}"
        if passed:
            self._verified(evidence, state.result)
        elif evidence == "reconciled":
            self._doubt("raised", error, counts=False, refuted=True)
            raise self._unknown()
        else:
            self._doubt("raised", error, refuted=True)

    def _nothing_happened(self, error: Exception, before: EffectState) -> None:
        wish = getattr(error, "retry_after", None)
        wait = min(wish, LONGEST_WAIT) if isinstance(wish, int | float) and wish > 0 else 0
        self._recorder.advance(
            self._state,
            "refused" if isinstance(error, TransientError) else "denied",
            state=before if self._writes else None,
            error=self._describe(error),
            not_before=self._step.host.now() + int(wait * SECOND),
            counts=True,
        )

    def _doubt(
        self,
        doubt: effects.Doubt,
        error: str,
        since: int | None = None,
        counts: bool | None = None,
        refuted: bool = False,
    ) -> None:
        """A crash uses none of the attempts: losing workers has a limit of its own."""
        state, host = self._state, self._step.host
        self._recorder.advance(
            state,
            doubt,
            state=None if self._safety() == "read_only" else "unknown",
            error=error,
            not_before=(since or host.now()) + self._settle_time(),
            refuted=refuted,
            counts=doubt == "raised" if counts is None else counts,
        )

    def _safety(self) -> Safety:
        return effects.stricter(self._state.safety or "undeclared", self._declared.safety)

    def _may_repeat(self) -> bool:
        return effects.REMEDIES[self._safety()]["cut_off"] == "again"

    def _settle_time(self) -> int:
        declared, lease = (self._declared.settle, self._state.settle), self._step.host.lease_seconds
        return int(max(lease if seconds is None else seconds for seconds in declared) * SECOND)

    async def _recover(self, doubt: effects.Doubt) -> None:
        step, state, safety = self._step, self._state, self._safety()
        remedy = effects.REMEDIES[safety][doubt]
        if safety != "read_only" and await self._already_settled():
            return
        if step.execution.cancelled or (step.abandoned and remedy == "again"):
            raise Abandoned
        if remedy == "reconcile" and state.effect_token not in self._recorder.record.waits:
            if await self._let_settle() or await self._reconcile():
                return
            remedy = effects.REMEDIES["undeclared"][doubt]
        elif remedy == "again":
            if safety == "read_only" or doubt == "raised" or not await self._let_settle():
                self._retry()
            return
        inherited_doubt = state.origin and not state.failures  # failing would get no further
        if remedy == "fail" and not inherited_doubt:
            raise self._unknown()
        self._recorder.expose(state)
        self._settle(await step.decision(state.effect_token, even_if_abandoned=True))

    async def _let_settle(self) -> bool:
        """Wait for a call that may still be on its way. Says whether that answered the doubt."""
        state = self._state
        token = f"{state.effect_token}.settle"
        until = state.not_before or self._step.host.now() + self._settle_time()
        await self._step.pause(token, "settle", until, even_if_abandoned=True)
        return await self._already_settled()

    async def _already_settled(self) -> bool:
        """By the call's own late result, or by an operator before this run inherited it."""
        decision = await self._step.host.decision(self._state.effect_token)
        if not decision or decision.outcome == "withdrawn":
            return False
        self._settle(decision)
        return True

    def _settle(self, decision: e.Decision) -> None:
        state = self._state
        self._recorder.close_doubt(state.effect_token, decision)
        if decision.outcome == "returned" and state.phase == "cut_off":
            self._took_effect("returned", decision.value)
        elif decision.outcome == "not_happened":
            self._recorder.advance(state, "again", state="none", evidence="operator")
        else:
            self._verified("operator", decision.value)

    async def _reconcile(self) -> bool:
        """Ask the destination. Says whether it could tell."""
        step, state, reconcile = self._step, self._state, self._declared.reconcile
        assert reconcile
        await step.boundary(even_if_abandoned=True)
        keywords = await self._inputs.keywords(step, reconcile)
        try:
            answer = await self._ask(reconcile, (), keywords)
        except Exception as error:
            log.warning("reconcile failed", tool=self._tool.name, error=type(error).__name__)
            return False
        if isinstance(answer, Happened):
            result = await self._keep(answer.result, "reconciled")
            settled = e.Decision(v=1, outcome="happened", by="reconcile", value=result)
            self._recorder.close_doubt(state.effect_token, settled)
            self._took_effect("reconciled", result)
        elif isinstance(answer, NotHappened):
            settled = e.Decision(v=1, outcome="not_happened", by="reconcile")
            self._recorder.close_doubt(state.effect_token, settled)
            self._recorder.advance(state, "refused", state="none", evidence="reconciled")
        return isinstance(answer, Happened | NotHappened)

    async def _ask(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        timeout = self._declared.timeout or self._spec.timeout
        return await self._step.invoke(
            function, arguments, keywords, timeout=timeout, purpose="settle"
        )

    def _retry(self, not_before: int | None = None) -> None:
        """Schedule another attempt, if the attempts and the run's time allow one."""
        state, options, now = self._state, self._spec.retry_options, self._step.host.now()
        if self._step.abandoned:
            raise Abandoned
        failed = f"{self._tool.name} failed: {state.error}"
        if state.failures >= options.attempts:
            raise StepFailed(f"{failed} (attempt {state.failures} of {options.attempts})")
        delay = 0.0
        if state.failures:
            wish = (not_before - now) / SECOND if not_before else None
            delay = effects.backoff(state.failures, options.initial_delay, options.max_delay, wish)
        checks = bool(self._declared.reconcile) + bool(self._declared.verify)
        needed = delay + (self._declared.timeout or self._took) + self._took * checks
        left = self._step.execution.time_left()
        if state.failures and left is not None and needed >= left:
            raise StepFailed(f"{failed} (no time was left for another attempt)")
        self._recorder.advance(state, "again", not_before=now + int(delay * SECOND))

    def _unknown(self) -> StepFailed:
        advice = effects.ADVICE
        if self._declared.safety != "undeclared":
            advice = advice.partition(". ")[0]
        return StepFailed(f"{self._tool.name} failed: {self._state.error}. {advice}.")

    def _describe(self, error: BaseException) -> str:
        return describe(error, self._spec.secrets)
