"""A tool call, from whatever phase it is in to its end, so that a resume just carries on.

Each phase is stored before the run acts on it. `ToolCall.perform` has one case for each:

    phase            what is done                         what may follow
    new, again       store the attempt, and call          attempted
    attempted        the call ends, or its worker is lost verified, returned, refused, denied,
                                                          raised, cut_off
    returned         ask the tool's `verify`              verified, raised
    refused          back off, while attempts are left    again
    denied           the step fails
    raised, cut_off  the remedy in `journal.effects`      again, refused, returned, verified
    verified         the step has its result              cut_off, if a failed check disputes it;
                                                          again, if `restarts.redoing` says so
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import structlog
from msgspec import structs

from keylane.calls.call import Call, NotMade
from keylane.calls.limits import tool_limit
from keylane.calls.transport import Unsent
from keylane.clock import SECOND
from keylane.engine import restored, supplied
from keylane.engine.limits.turns import is_in_line, turn
from keylane.engine.restarts import redoing
from keylane.engine.state.copies import STATE, with_state
from keylane.engine.step import Abandoned, CutOff, Purpose, Step
from keylane.engine.waits import MAX_WAIT_SECONDS
from keylane.errors import ArgumentError, PermanentError, StepFailed, StopProcessing, TransientError
from keylane.journal import builders, effects
from keylane.journal import entries as e
from keylane.journal.failures import describe
from keylane.journal.values import keeps_its_type
from keylane.messages.receipts import EffectState
from keylane.project.checks.state import reconciles_state
from keylane.project.spec import AgentSpec
from keylane.project.tools import Happened, NotHappened, Safety, Tool

log = structlog.get_logger()


class Inputs(Protocol):
    """Makes the arguments afresh for each attempt, since a tool may change what it is given."""

    async def keywords(self, step: Step, function: Callable[..., Any]) -> dict[str, Any]:
        """For the tool or its `reconcile`. Raises `StepFailed` if the arguments do not fit."""

    async def request(self, step: Step) -> e.Stored | None: ...

    def context(self, step: Step) -> dict[str, Any]: ...

    def by_place(self, keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]: ...

    async def context_set(self, step: Step, keywords: dict[str, Any]) -> e.Stored | None:
        """The fields that a call with these keywords has set in its context."""

    def state_set(self, keywords: dict[str, Any]) -> e.Stored | None:
        """Of that, only its change of the key's state."""

    def release(self) -> None: ...


class ToolCall:
    def __init__(
        self, step: Step, tool: Tool, inputs: Inputs, spec: AgentSpec, isolated: bool
    ) -> None:
        self.step = step
        self.isolated = isolated
        self.state = step.state
        self.recorder = step.recorder
        self.tool = tool
        self.declared = tool.declaration
        self.inputs = inputs
        self.spec = spec
        self.writes = not tool.declaration.read_only
        step.exact_return = step.exact or bool(self.declared.verify)
        self.took = 0.0  # seconds, of the latest attempt

    async def perform(self) -> e.Stored:
        step, state, record = self.step, self.state, self.recorder.record
        try:
            if begun := step.begun:
                await self._call(begun.keywords, "none", begun.call)
            elif state.phase == "attempted":
                self._doubt("cut_off", "its worker was lost", record.lost_at)
            elif state.phase == "verified" and state.standing == "disputed":
                self._dispute()
            elif state.origin and state.phase == "verified" and self._is_made_again():
                self.recorder.advance(state, "again")
            while state.phase != "verified":
                match state.phase:
                    case "again" if state.effect == "unknown" and not self._may_repeat():
                        self._doubt("cut_off", "a deploy made its declaration stricter")
                    case "new" | "again" if self.writes and restored.in_doubt(record, state):
                        await self._presume_attempt()
                    case "new" | "again":
                        await self._attempt()
                    case "returned":
                        await self._verify()
                    case "refused":
                        self._retry(state.not_before)
                    case "denied":
                        raise StepFailed(f"{self.tool.name} failed: {state.error}")
                    case "cut_off" | "raised":
                        await self._remedy(state.phase)
            step.context = state.context
            if state.failure == "failed":
                raise StepFailed(state.error)
            result = await step.values.fetch(state.result)
            if state.failure == "stopped":
                raise StopProcessing(result)
            if state.origin:  # it may have been stored as JSON alone
                with suppress(ArgumentError):
                    return await supplied.as_annotated(step, self.tool, result)
            return result
        finally:
            self.inputs.release()
            step.release_process()

    # Attempts

    def _is_made_again(self) -> bool:
        agent = self.step.execution.agent
        return redoing.is_made_again(self.recorder.record, self.state, self.tool, agent)

    async def _prepare(self) -> tuple[dict[str, Any], e.Stored | None]:
        if not self.step.may_act:
            await self.step.boundary()
        keywords = await self.inputs.keywords(self.step, self.tool.function)
        return keywords, None if self.state.attempts else await self.inputs.request(self.step)

    def _withdraw_inherited_doubt(self) -> None:
        if self.state.origin and self.state.effect == "unknown":
            self.recorder.close_doubt(self.state.effect_token, e.WITHDRAWN)

    async def _attempt(self) -> None:
        step, state = self.step, self.state
        if state.not_before:
            await step.pause(f"{state.effect_token}.backoff", "backoff", state.not_before)
        keywords, request = await self._prepare()
        if not (self.declared.rate_limit or is_in_line(step)):
            await self._store_and_call(keywords, request)
            return
        async with turn(step, tool_limit(self.tool, self.isolated), isolated=self.isolated):
            await self._store_and_call(keywords, request)

    async def _store_and_call(self, keywords: dict[str, Any], request: e.Stored | None) -> None:
        step, state = self.step, self.state
        if self.isolated:
            await step.reserve_process()
        if not step.may_act:
            await step.boundary()
        before = state.effect  # a refusal says nothing about an earlier attempt that is in doubt
        self._withdraw_inherited_doubt()
        entry = builders.attempted(self.recorder.stamp(), state.asked.step, self.tool, request)
        self.recorder.move(state, entry)
        step.write, step.keywords = None, keywords
        await self._call(keywords, before)

    async def _presume_attempt(self) -> None:
        """Record the attempt that a restore may have forgotten. It is never just made again."""
        _, request = await self._prepare()  # one whose arguments do not fit was never made
        self._withdraw_inherited_doubt()
        safety = "reconcile" if self.declared.reconcile else "undeclared"
        self.recorder.advance(
            self.state, "attempted", safety=safety, settle=self.declared.settle, request=request
        )
        self._doubt("cut_off", restored.FORGOTTEN, self.recorder.record.restores[-1])

    async def _call(
        self, keywords: dict[str, Any], before: EffectState, running: Call | None = None
    ) -> None:
        """Make the call of a stored attempt, unless it is `running`, and record how it ends."""
        began = self.recorder.now()
        try:
            value = await self._await_value(keywords, running)
        except StopProcessing as stop:
            response = await self._keep(stop.response, exact=False)
            response = structs.replace(response, unpublished=not stop.publish_outbound)
            change = self.inputs.state_set(keywords)
            self._verified("returned", response, failure="stopped", context=change)
        except Abandoned:  # while the attempt was being stored, so the call was never made
            self.recorder.advance(self.state, "again", state=before if self.writes else None)
            raise
        except NotMade:
            self.step.write = None
            self.recorder.advance(self.state, "again", state=before if self.writes else None)
        except CutOff as cut:
            self._doubt("cut_off", str(cut), counts=True, context=await self._set_so_far(keywords))
        except (TransientError, PermanentError) as error:
            self._nothing_happened(error, before)
        except Exception as error:
            self._doubt("raised", describe(error), context=await self._set_so_far(keywords))
        else:
            result, context = e.NOTHING if value is None else await self._keep(value), None
            try:
                if self.tool.takes_context:
                    context = await self.inputs.context_set(self.step, keywords)
            except StepFailed:  # a retry takes the call over
                context = self.inputs.state_set(keywords)
                raise
            finally:
                self._took_effect("returned", result, context)
        self.took = (self.recorder.now() - began) / SECOND

    async def _set_so_far(self, keywords: dict[str, Any]) -> e.Stored | None:
        """It counts if the write turns out to have happened. Half a change of state does not."""
        with suppress(StepFailed):
            fields = await self.inputs.context_set(self.step, keywords) if self.writes else None
            return fields and structs.replace(fields, state=None)
        return None

    async def _await_value(self, keywords: dict[str, Any], running: Call | None) -> Any:
        step, timeout = self.step, self.declared.timeout
        purpose: Purpose = "write" if self.writes else "read"
        try:
            if not running:
                function, given = self.tool.function, self.inputs.by_place(keywords)
                return await step.call_once(function, *given, timeout, purpose)
            if not running.done:
                running.on_done = step.wake
            step.execution.save()
            return await step.watch(running, timeout, purpose)
        except CutOff as cut:
            if self.writes:
                await step.linger(cut.call)
                if cut.call.error is None:
                    return cut.call.value
                if isinstance(cut.call.error, TransientError | PermanentError | NotMade):
                    raise cut.call.error from None
            raise

    def _retry(self, not_before: int | None = None) -> None:
        """Schedule another attempt, if the attempts and the run's time allow one."""
        state, options, now = self.state, self.spec.retry_options, self.recorder.now()
        if self.step.abandoned:
            raise Abandoned
        failed = f"{self.tool.name} failed: {state.error}"
        if state.failures >= options.attempts:
            raise StepFailed(f"{failed} (attempt {state.failures} of {options.attempts})")
        delay = 0.0
        if state.failures:
            after = (not_before - now) / SECOND if not_before else None
            delay = effects.backoff(state.failures, options.initial_delay, options.max_delay, after)
        checks = bool(self.declared.reconcile) + bool(self.declared.verify)
        needed = delay + (self.declared.timeout or self.took) + self.took * checks
        left = self.step.execution.time_left()
        if state.failures and left is not None and needed >= left:
            raise StepFailed(f"{failed} (no time was left for another attempt)")
        self.recorder.advance(state, "again", not_before=now + int(delay * SECOND))

    # Known outcomes

    async def _keep(self, value: Any, evidence: str = "returned", exact: bool = True) -> e.Stored:
        what = f"the result of {self.tool.name}"
        exact = exact and self.step.exact_return
        try:
            if type(value) is Unsent:
                raise StepFailed(f"{what} cannot be stored: {value.cause}")
            exact = exact and (not self.step.or_json or keeps_its_type(value))
            return await self.step.values.store(value, what, exact=exact)
        except StepFailed as error:  # it did happen, and must not happen again
            self._verified(evidence, e.NOTHING, failure="failed", error=str(error))
            raise

    def _took_effect(
        self, evidence: str, result: e.Stored, context: e.Stored | None, lost: tuple[str, ...] = ()
    ) -> None:
        known = {"context": context, "lost": lost} if context or lost else {}
        if self.declared.verify:
            self.recorder.advance(self.state, "returned", result=result, evidence=evidence, **known)
        else:
            self._verified(evidence, result, **known)

    def _verified(self, evidence: str, result: e.Stored, **more: Any) -> None:
        state, at = self.state, self.recorder.stamp()
        wrote = state.effect != "none"
        entry = builders.verified(at, state.asked.step, wrote, evidence, result, **more)
        self.recorder.move(state, entry)

    def _nothing_happened(self, error: Exception, before: EffectState) -> None:
        after = getattr(error, "retry_after", None)
        wait = min(after, MAX_WAIT_SECONDS) if isinstance(after, int | float) and after > 0 else 0
        self.recorder.advance(
            self.state,
            "refused" if isinstance(error, TransientError) else "denied",
            state=before if self.writes else None,
            error=describe(error),
            not_before=self.recorder.now() + int(wait * SECOND),
            counts=True,
        )

    async def _verify(self) -> None:
        step, state, verify = self.step, self.state, self.declared.verify
        evidence = "reconciled" if state.evidence == "reconciled" else "checked"
        if not verify:  # a deploy removed it
            self._verified(state.evidence or "returned", state.result, lost=state.lost)
            return
        await step.boundary(even_if_abandoned=True)
        arguments = (
            step.values.load(await step.values.fetch(state.result)),
            self.inputs.context(step),
        )
        try:
            passed = await self._ask(verify, arguments, {})
            error = "its verify function says that the effect is not there"
        except Exception as problem:
            passed, error = False, f"its verify function failed: {describe(problem)}"
        if passed:
            self._verified(evidence, state.result, lost=state.lost)
        elif evidence == "reconciled":
            self._doubt("raised", error, counts=False, refuted=True)
            raise self._unknown()
        else:
            self._doubt("raised", error, refuted=True)

    async def _ask(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        timeout = self.declared.timeout or self.spec.timeout
        answer = await self.step.invoke(
            function, arguments, keywords, timeout=timeout, purpose="settle", isolated=self.isolated
        )
        if type(answer) is Unsent:  # which would count as a yes
            raise StepFailed(answer.cause)
        return answer

    # Doubts

    def _doubt(
        self,
        doubt: effects.Doubt,
        error: str,
        since: int | None = None,
        counts: bool | None = None,
        **more: Any,
    ) -> None:
        """A crash uses none of the attempts: losing workers has a limit of its own."""
        self.recorder.advance(
            self.state,
            doubt,
            state=None if self._safety() == "read_only" else "unknown",
            error=error,
            not_before=(since or self.recorder.now()) + self._settle_time(),
            counts=doubt == "raised" if counts is None else counts,
            **more,
        )

    def _doubt_anew(self, why: str) -> None:
        """The call is long over, so there is nothing to let settle."""
        since = self.recorder.now() - self._settle_time()
        self._doubt("cut_off", why, since, anew=True, lost=self.state.lost)

    def _dispute(self) -> None:
        lost = ", ".join(self.state.lost)
        check = "the run that made it failed its check"
        self._doubt_anew(f"the context's {lost} {supplied.LOST} it" if lost else check)

    def _safety(self) -> Safety:
        return effects.stricter(self.state.safety or "undeclared", self.declared.safety)

    def _may_repeat(self) -> bool:
        return effects.REMEDIES[self._safety()]["cut_off"] == "again"

    def _settle_time(self) -> int:
        declared, lease = (self.declared.settle, self.state.settle), self.step.host.lease_seconds
        return int(max(lease if seconds is None else seconds for seconds in declared) * SECOND)

    async def _remedy(self, doubt: effects.Doubt) -> None:
        step, state, safety = self.step, self.state, self._safety()
        remedy = effects.REMEDIES[safety][doubt]
        if safety != "read_only" and await self._already_decided():
            return
        if step.cancelled or (step.abandoned and remedy == "again"):
            raise Abandoned
        if remedy == "reconcile" and state.effect_token not in self.recorder.record.waits:
            if await self._let_settle() or await self._reconcile():
                return
            remedy = effects.REMEDIES["undeclared"][doubt]
        elif remedy == "again":
            if safety == "read_only" or doubt == "raised" or not await self._let_settle():
                self._retry()
            return
        # A retry that failed on the doubt that it inherited would fail every time, so it waits.
        inherited_doubt = state.origin and not state.failures
        if remedy == "fail" and not inherited_doubt:
            raise self._unknown()
        self.recorder.ask_operator(state, supplied.fields_to_give(step, self.tool))
        await self._follow(await step.decision(state.effect_token, even_if_abandoned=True))

    async def _let_settle(self) -> bool:
        """Wait for a call that may still be on its way. Says whether that answered the doubt."""
        token = f"{self.state.effect_token}.settle"
        until = self.state.not_before or self.recorder.now() + self._settle_time()
        await self.step.pause(token, "settle", until, even_if_abandoned=True)
        return await self._already_decided()

    async def _already_decided(self) -> bool:
        """By the call's own late result, or by an operator before this run inherited it."""
        decision = await self.step.host.decision(self.state.effect_token)
        if not decision or decision.outcome == "withdrawn":
            return False
        await self._follow(decision)
        return True

    async def _follow(self, decision: e.Decision) -> None:
        step, state, token = self.step, self.state, self.state.effect_token
        if decision.outcome == "not_happened":
            self.recorder.close_doubt(token, decision)
            self.recorder.advance(
                state, "again", state="none", evidence="operator", cleared_at=decision.at
            )
            return
        if decision.outcome == "returned" and state.phase == "cut_off":
            if decision.context:
                await step.values.fetch(decision.context)
            self.recorder.close_doubt(token, decision)
            self._took_effect("returned", decision.value, decision.context)
            return
        # A call that had returned keeps its result, unless the operator gives another.
        kept = state.standing == "disputed" and decision.value == e.NOTHING
        try:
            result = await self._supplied(state.result if kept else decision.value)
        except ArgumentError as error:
            self.recorder.close_doubt(token, decision)
            self._doubt_anew(f"it happened, but give its result again, for {error}")
            return
        whole = decision.context is not None
        if not whole and supplied.lacks_state(step, self.tool):
            self.recorder.close_doubt(token, decision)
            self._doubt_anew(f"it happened, but {supplied.GIVE_STATE}")
            return
        given = await self._with_given_state(decision.context)
        context, lost = await supplied.context_of(step, self.tool, given, whole=whole)
        self.recorder.close_doubt(token, decision)
        self._verified("operator", result, context=context, lost=lost)

    async def _with_given_state(self, given: e.Stored | None) -> e.Stored | None:
        """An operator's `state` has the keys that the call set there."""
        step = self.step
        if not (given and step.execution.agent.spec.state):
            return given
        if (keys := step.values.load(await step.values.fetch(given)).get(STATE)) is None:
            return given
        context = self.inputs.context(step)
        context[STATE] = context[STATE] | keys if isinstance(keys, dict) else keys
        return with_state(given, self.inputs.state_set({"context": context}))

    async def _supplied(self, result: e.Stored) -> e.Stored:
        return await supplied.as_annotated(self.step, self.tool, result)

    async def _reconcile(self) -> bool:
        """Ask the destination. Says whether it could tell."""
        state, recorder, reconcile = self.state, self.recorder, self.declared.reconcile
        assert reconcile
        await self.step.boundary(even_if_abandoned=True)
        keywords = await self.inputs.keywords(self.step, reconcile)
        watched, given = None, dict(keywords)
        if "context" in keywords and restored.may_have_other_ids(recorder.record, state):
            watched = keywords["context"] = restored.WatchedContext(keywords["context"].copy())
        try:
            answer = await self._ask(reconcile, (), keywords)
        except Exception as error:
            log.warning("reconcile failed", tool=self.tool.name, error=type(error).__name__)
            return False
        if isinstance(answer, Happened):
            if watched is not None:
                given["context"].update(watched)
            return await self._reconciled(answer.result, given)
        if not isinstance(answer, NotHappened) or (watched is not None and watched.used_ids):
            return False
        decision = e.Decision(v=1, outcome="not_happened", by="reconcile")
        recorder.close_doubt(state.effect_token, decision)
        recorder.advance(
            state, "refused", state="none", evidence="reconciled", cleared_at=recorder.stamp()
        )
        return True

    async def _reconciled(self, value: Any, keywords: dict[str, Any]) -> bool:
        step, state = self.step, self.state
        kept = state.standing == "disputed" and value is None
        try:
            result = state.result if kept else await self._keep(value, "reconciled")
            result = await self._supplied(result)
        except ArgumentError as error:
            why = f"reconcile found that it happened, but give its result, for {error}"
            self.recorder.advance(state, state.phase, error=why, lost=state.lost)
            return False
        fields = with_state(
            await self._set_so_far(keywords), change := self.inputs.state_set(keywords)
        )
        if not change and supplied.lacks_state(step, self.tool) and not reconciles_state(self.tool):
            why = f"reconcile found that it happened, but {supplied.GIVE_STATE}"
            self.recorder.advance(state, state.phase, error=why, lost=state.lost)
            return False
        context, lost = await supplied.context_of(step, self.tool, fields, whole=False)
        if lost and state.lost:  # a run has already failed for want of them
            return False
        decision = e.Decision(v=1, outcome="happened", by="reconcile", value=result)
        self.recorder.close_doubt(state.effect_token, decision)
        self._took_effect("reconciled", result, context, lost)
        return True

    def _unknown(self) -> StepFailed:
        failed = f"{self.tool.name} failed: {self.state.error}. {effects.NOT_RETRIED}"
        undeclared = self.declared.safety == "undeclared" and not self.tool.in_worker
        return StepFailed(failed + effects.WHAT_TO_DECLARE if undeclared else failed)


async def await_resolution(step: Step, tool: str, request: str) -> object:
    """Wait until an operator has resolved the tool's `unknown_calls`.

    If one of them had these very arguments and did happen, return its result, in a list.
    """
    recorder, values = step.recorder, step.values
    results = []
    for call in recorder.record.unknown_calls(tool):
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
