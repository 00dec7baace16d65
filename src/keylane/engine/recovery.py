"""Settles a call that is in doubt, by the remedy that `effects` gives for its declaration."""

import structlog

from keylane.engine import restored
from keylane.engine.step import Abandoned
from keylane.engine.tool_call import ToolCall
from keylane.journal import effects
from keylane.journal import entries as e
from keylane.project.tools import Happened, NotHappened

log = structlog.get_logger()


async def recover(call: ToolCall, doubt: effects.Doubt) -> None:
    step, state, safety = call.step, call.state, call.safety()
    remedy = effects.REMEDIES[safety][doubt]
    if safety != "read_only" and await _already_settled(call):
        return
    if step.execution.cancelled or (step.abandoned and remedy == "again"):
        raise Abandoned
    if remedy == "reconcile" and state.effect_token not in call.recorder.record.waits:
        if await _let_settle(call) or await _reconcile(call):
            return
        remedy = effects.REMEDIES["undeclared"][doubt]
    elif remedy == "again":
        if safety == "read_only" or doubt == "raised" or not await _let_settle(call):
            call.retry()
        return
    inherited_doubt = state.origin and not state.failures  # failing would get no further
    if remedy == "fail" and not inherited_doubt:
        raise call.unknown()
    call.recorder.expose(state)
    _settle(call, await step.decision(state.effect_token, even_if_abandoned=True))


async def _let_settle(call: ToolCall) -> bool:
    """Wait for a call that may still be on its way. Says whether that answered the doubt."""
    state = call.state
    token = f"{state.effect_token}.settle"
    until = state.not_before or call.step.host.now() + call.settle_time()
    await call.step.pause(token, "settle", until, even_if_abandoned=True)
    return await _already_settled(call)


async def _already_settled(call: ToolCall) -> bool:
    """By the call's own late result, or by an operator before this run inherited it."""
    decision = await call.step.host.decision(call.state.effect_token)
    if not decision or decision.outcome == "withdrawn":
        return False
    _settle(call, decision)
    return True


def _settle(call: ToolCall, decision: e.Decision) -> None:
    state = call.state
    call.recorder.close_doubt(state.effect_token, decision)
    if decision.outcome == "returned" and state.phase == "cut_off":
        call.took_effect("returned", decision.value)
    elif decision.outcome == "not_happened":
        call.recorder.advance(
            state, "again", state="none", evidence="operator", cleared_at=decision.at
        )
    else:
        call.verified("operator", decision.value)


async def _reconcile(call: ToolCall) -> bool:
    """Ask the destination. Says whether it could tell."""
    step, state, reconcile = call.step, call.state, call.declared.reconcile
    assert reconcile
    await step.boundary(even_if_abandoned=True)
    keywords = await call.inputs.keywords(step, reconcile)
    watched = None
    if "context" in keywords and restored.may_have_other_ids(call.recorder.record, state):
        watched = keywords["context"] = restored.WatchedContext(keywords["context"])
    try:
        answer = await call.ask(reconcile, (), keywords)
    except Exception as error:
        log.warning("reconcile failed", tool=call.tool.name, error=type(error).__name__)
        return False
    if isinstance(answer, NotHappened) and watched is not None and watched.used_ids:
        return False
    if isinstance(answer, Happened):
        result = await call.keep(answer.result, "reconciled")
        settled = e.Decision(v=1, outcome="happened", by="reconcile", value=result)
        call.recorder.close_doubt(state.effect_token, settled)
        call.took_effect("reconciled", result)
    elif isinstance(answer, NotHappened):
        settled = e.Decision(v=1, outcome="not_happened", by="reconcile")
        call.recorder.close_doubt(state.effect_token, settled)
        cleared_at = call.recorder.stamp()
        call.recorder.advance(
            state, "refused", state="none", evidence="reconciled", cleared_at=cleared_at
        )
    return isinstance(answer, Happened | NotHappened)
