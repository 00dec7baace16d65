"""Takes a tool call from whatever phase it is in to its end, so a resume just carries on."""

from typing import Any

from keylane.clock import SECOND
from keylane.engine import restored
from keylane.engine.calls import Call
from keylane.engine.recovery import recover
from keylane.engine.step import Abandoned, CutOff, Purpose
from keylane.engine.tool_call import ToolCall
from keylane.errors import PermanentError, StepFailed, StopProcessing, TransientError
from keylane.journal import entries as e
from keylane.journal.failures import describe
from keylane.messages.receipts import EffectState


async def perform(call: ToolCall) -> e.Stored:
    state, record = call.state, call.recorder.record
    try:
        if begun := call.step.execution.begun:
            call.step.execution.begun = None
            await _see_through(call, begun.keywords, "none", begun.call)
        elif state.phase == "attempted":
            call.doubt("cut_off", "its worker was lost", call.recorder.record.lost_at)
        while state.phase != "verified":
            match state.phase:
                case "again" if state.effect == "unknown" and not call.may_repeat():
                    call.doubt("cut_off", "a deploy made its declaration stricter")
                case "new" | "again" if call.writes and restored.in_doubt(record, state):
                    await _presume_attempt(call)
                case "new" | "again":
                    await _attempt(call)
                case "returned":
                    await _verify(call)
                case "refused":
                    call.retry(state.not_before)
                case "denied":
                    raise StepFailed(f"{call.tool.name} failed: {state.error}")
                case "cut_off" | "raised":
                    await recover(call, state.phase)
        call.step.context = state.context
        if state.failure == "failed":
            raise StepFailed(state.error)
        result = await call.values.fetch(state.result)
        if state.failure == "stopped":
            raise StopProcessing(result)
        return result
    finally:
        call.inputs.release()


async def _attempt(call: ToolCall) -> None:
    step, state = call.step, call.state
    if state.not_before:
        await step.pause(f"{state.effect_token}.backoff", "backoff", state.not_before)
    await step.boundary()
    keywords = await call.inputs.keywords(step, call.tool.function)
    request = None if state.attempts else await call.inputs.request(step)
    await step.boundary()
    # A refusal says nothing about an earlier attempt that is still in doubt.
    before = state.effect
    if state.origin and before == "unknown":
        call.recorder.close_doubt(state.effect_token, e.WITHDRAWN)
    call.recorder.advance(
        state,
        "attempted",
        state="attempted" if call.writes else None,
        safety=call.declared.safety,
        settle=call.declared.settle,
        request=request,
    )
    step.write = None
    await _see_through(call, keywords, before)


async def _presume_attempt(call: ToolCall) -> None:
    """Record the attempt that a restore may have forgotten. It is never just made again."""
    step, state, recorder = call.step, call.state, call.recorder
    await step.boundary()
    await call.inputs.keywords(step, call.tool.function)  # one that does not fit was never made
    request = None if state.attempts else await call.inputs.request(step)
    if state.origin and state.effect == "unknown":
        recorder.close_doubt(state.effect_token, e.WITHDRAWN)
    safety = "reconcile" if call.declared.reconcile else "undeclared"
    recorder.advance(
        state, "attempted", safety=safety, settle=call.declared.settle, request=request
    )
    call.doubt("cut_off", restored.FORGOTTEN, recorder.record.restores[-1])


async def _see_through(
    call: ToolCall, keywords: dict[str, Any], before: EffectState, running: Call | None = None
) -> None:
    """Make the call of a stored attempt, unless it is `running`, and record how it ends."""
    state, host = call.state, call.step.host
    began = host.now()
    try:
        value = await _call(call, keywords, running)
    except StopProcessing as stop:
        call.verified("returned", await call.keep(stop.response), failure="stopped")
    except Abandoned:  # while the attempt was being stored, so the call was never made
        call.recorder.advance(state, "again", state=before if call.writes else None)
        raise
    except CutOff:
        pass
    except (TransientError, PermanentError) as error:
        call.nothing_happened(error, before)
    except Exception as error:
        call.doubt("raised", describe(error))
    else:
        await _returned(call, value, keywords)
    call.took = (host.now() - began) / SECOND


async def _call(call: ToolCall, keywords: dict[str, Any], running: Call | None) -> Any:
    step, timeout = call.step, call.declared.timeout
    purpose: Purpose = "write" if call.writes else "read"
    try:
        if running:
            if not running.done:
                running.on_done = step.wake
            step.execution.save()
            return await step.watch(running, timeout, purpose)
        return await step.invoke(call.tool.function, (), keywords, timeout=timeout, purpose=purpose)
    except CutOff as cut:
        if call.writes:
            await step.linger(cut.call)
            if cut.call.error is None:
                return cut.call.value
            if isinstance(cut.call.error, TransientError | PermanentError):
                raise cut.call.error from None
        call.doubt("cut_off", str(cut), counts=True)
        raise


async def _returned(call: ToolCall, value: Any, keywords: dict[str, Any]) -> None:
    result = await call.keep(value)
    try:
        await call.inputs.keep_context(call.step, keywords)
    finally:
        call.took_effect("returned", result)


async def _verify(call: ToolCall) -> None:
    state, verify = call.state, call.declared.verify
    evidence = "reconciled" if state.evidence == "reconciled" else "checked"
    if not verify:  # a deploy removed it
        call.verified(state.evidence or "returned", state.result)
        return
    await call.step.boundary(even_if_abandoned=True)
    result = call.values.load(await call.values.fetch(state.result))
    arguments = result, call.inputs.context(call.step)
    try:
        passed = await call.ask(verify, arguments, {})
        error = "its verify function says that the effect is not there"
    except Exception as problem:
        passed, error = False, f"its verify function failed: {describe(problem)}"
    if passed:
        call.verified(evidence, state.result)
    elif evidence == "reconciled":
        call.doubt("raised", error, counts=False, refuted=True)
        raise call.unknown()
    else:
        call.doubt("raised", error, refuted=True)
