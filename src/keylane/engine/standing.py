"""Which inherited effects still stand: by `undoes`, a failed check, or an operator's word."""

import asyncio

from msgspec import structs

from keylane.engine.execution import Execution
from keylane.engine.restarts import redoing
from keylane.engine.step import NO_PERSON, Abandoned, Step
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal import ledger, undoing
from keylane.journal.record import Record, calls_in
from keylane.journal.requests import Request

KIND = "standing"
RECHECK_SECONDS = 0.01


def _ids(calls: list[e.StepState]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(call.asked.operation_id or "" for call in calls))


def dispute(execution: Execution, earlier: Record) -> None:
    """A failed check speaks against every effect, and a lost field against its own call."""
    missed = earlier.missed and earlier.ended and earlier.ended.status == "failed"
    calls = [
        call
        for call in calls_in(execution.record.inherited.values())
        if call.asked.kind not in e.CHILDREN  # each has a check of its own
        if ledger.is_settled(call) and (earlier.check_failed or (missed and call.lost))
    ]
    if calls:
        execution.recorder.add(e.Reviewed(execution.recorder.stamp(), disputed=_ids(calls)))


async def pair_off(execution: Execution) -> None:
    """Retire each effect that a declared call has undone, with that call."""
    tools = (tool for agent in execution.agent.with_members() for tool in agent.callable_tools)
    declared, calls = {tool.name: tool.undoes for tool in tools}, []
    for call in calls_in(execution.record.inherited.values()):
        told = call.effect == "unknown" and await execution.host.decision(call.effect_token)
        if told and told.outcome in ("happened", "returned"):
            calls.append(structs.replace(call, effect="verified"))
        elif call.effect != "none" and not (told and told.outcome == "not_happened"):
            calls.append(call)
    if undone := undoing.undone(calls, declared, execution.record.payload):
        execution.recorder.add(e.Reviewed(execution.recorder.stamp(), undone=tuple(undone)))


def _taken_over(record: Record, request: Request | None) -> e.StepState | None:
    return ledger.earlier_call(record, request) if request else None


def is_in_question(execution: Execution, request: Request | None, approved: bool) -> bool:
    """Before a write, or with no request before the run completes."""
    record = execution.record
    if not request and any(redoing.outdated(record)):
        return True
    earlier = _taken_over(record, request)
    if not record.inherited_at or ledger.is_settled(earlier):
        return False
    if approved:
        return bool(ledger.in_question(record, earlier))
    # The last two lead to an approval, but other branches must first have their turn here.
    return bool(
        ledger.in_question(record, earlier)
        or ledger.substitutes(record, earlier)
        or (request and ledger.bypassed(record, request, execution.agent.tool_names))
    )


async def review(step: Step, request: Request | None, approved: bool, *also: str) -> None:
    """Ask an operator about each effect in question. If one was undone, the run starts over.

    Steps of the kinds `also` may be here too.
    """
    recorder, record = step.recorder, step.recorder.record
    # Another branch may yet ask for the later write.
    while not step.execution.only_busy_with(KIND, *also):
        if step.abandoned:
            raise Abandoned
        await asyncio.sleep(RECHECK_SECONDS)
    await step.boundary()
    earlier = _taken_over(record, request)
    # A call that has substitutes is approved first, for without it the run may come back to them.
    put_off = not approved and ledger.substitutes(record, earlier)
    doubts = ledger.in_question(record, earlier) if record.inherited_at and not put_off else []
    reasons = [(call, _why(call, suspects)) for call, suspects in doubts]
    reasons += () if request else redoing.outdated(record)
    if reasons and step.unattended:
        raise StepFailed(NO_PERSON)
    asked = {id(call) for call in record.open_questions().values()}
    for call, why in reasons:
        if id(call) not in asked:
            asked.add(id(call))
            recorder.question(call, why)
    questions = record.open_questions()
    answers = {token: await step.decision(token) for token in questions}
    for token, answer in answers.items():
        recorder.close_question(token, answer)
    gone = [questions[token] for token, it in answers.items() if it.outcome == "not_happened"]
    undone = _ids(gone)
    standing = [*questions.values()]
    if gone and not doubts:  # it is only outdated, which casts no doubt on the writes before it
        before = calls_in(record.steps[: max(call.asked.step for call in gone)])
        standing += [call for call in before if call.effect == "verified"]
    stand = tuple(each for each in _ids(standing) if each not in undone)
    stale = _ids([each for call, later in doubts if call in gone for each in later])
    if answers:
        recorder.add(e.Reviewed(recorder.stamp(), stand, undone, stale))
    if record.restarting:
        step.execution.leave()
        await step.boundary(even_if_abandoned=True)


def _why(call: e.StepState, suspects: list[e.StepState]) -> str:
    later = ", ".join(sorted({each.asked.name for each in suspects}))
    can_declare = call.asked.kind not in e.CHILDREN and not all(each.undoes for each in suspects)
    advice = ". @tool(undoes=...) says that for you" if can_declare else ""
    return (
        f"{call.asked.name} happened, but {later} came after it and may have undone it. Say "
        f"whether it --stands or was --undone{advice}"
    )
