"""A model's call to a trigger. It is a tool's step, which waits without a slot.

Its effect is that the child exists, so that is verified in the commit that starts it. A retry asks
again all the same, and so joins a child that completed and retries one that did not.
"""

from collections.abc import Awaitable, Callable

from keylane.agents.arguments import Arguments
from keylane.agents.callables import Invocation
from keylane.agents.triggers.scopes import name_of
from keylane.agents.triggers.terms import Terms, answer_now, terms_of
from keylane.engine.child_rows import BY_MODEL
from keylane.engine.execution import Execution
from keylane.engine.step import Abandoned, Step
from keylane.errors import StepFailed
from keylane.journal import builders
from keylane.journal import entries as e
from keylane.project.builtin.triggers import Answer

Amend = Callable[[Terms], Awaitable[Terms]]


async def perform(
    execution: Execution,
    call: Invocation,
    inputs: Arguments,
    scope: tuple[object, ...],
    amend: Amend | None,
    step: Step,
) -> e.Stored:
    state, recorder, number = step.state, step.recorder, step.state.asked.step
    terms = terms_of(call.tool.name, call.request.packed.json)
    link = BY_MODEL + await name_of(step, scope)
    if not state.wait:
        request = await inputs.request(step)
        terms = await amend(terms) if amend else terms
        await step.boundary()
        run_id = await terms.ask(execution, step, link)
        started = await step.values.store(terms.started(run_id), "its answer")
        if state.effect != "verified":
            recorder.move(state, builders.attempted(recorder.stamp(), number, call.tool, request))
        recorder.move(state, builders.verified(recorder.stamp(), number, True, run_id, started))
        if terms.patience is None:
            return started
        token, deadline = recorder.unique("child"), recorder.now() + terms.patience
        recorder.open_wait(state, token, "child", terms.agent, deadline, child=run_id)
    result = await step.values.store(await _answer(execution, step, link), "its answer")
    recorder.advance(state, "verified", evidence=state.evidence, result=result)
    return result


async def _answer(execution: Execution, step: Step, link: str) -> Answer:
    children, token = execution.children, step.state.wait or ""
    wait = execution.record.waits[token].opened
    assert wait.child and wait.deadline
    while not step.abandoned:
        seen = execution.notifications
        await execution.save()
        if not (answer := await answer_now(execution, link, wait.child, wait.deadline)):
            await step.await_notification(seen, wait.deadline)
            continue
        children.leave(link)
        is_late = isinstance(answer, dict) and answer["status"] == "timeout"
        step.recorder.close_wait(token, e.EXPIRED if is_late else e.CHILD_ENDED)
        if isinstance(answer, dict):
            return answer
        step.recorder.advance(step.state, "denied", state="none", error=answer.error)
        raise StepFailed(answer.error)
    children.drop(link)
    raise Abandoned
