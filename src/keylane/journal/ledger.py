"""What a retried, reopened or replanned run may take on trust from the calls that it inherits.

A saga that charges, fails and refunds leaves a verified charge that no longer holds. So an effect
is in question once the run has reused it, while a later write, which may have undone it, has not
been asked for again.
"""

from collections.abc import Collection, Iterator

from keylane.journal import entries as e
from keylane.journal.record import Record, calls_in
from keylane.journal.requests import Request

_RETIRED = ("undone", "stale")
_UNDOING = ("tool", *e.CHILDREN)  # the kinds of call that may take another back


def earlier_call(record: Record, request: Request) -> e.StepState | None:
    """The inherited call that this one repeats, and may take over: one with an effect, if any."""
    every = (call for call in record.inherited.values() if call.standing not in _RETIRED)
    failed = None
    for call in (call for call in every if request.repeats(call.asked)):
        if call.effect != "none":
            return call
        failed = failed or call
    return failed


def substitutes(record: Record, call: e.StepState | None) -> list[e.StepState]:
    """The writes that its run made in place of a failed call, as far as anyone can tell.

    After the failure that ended the run, writes to other tools are taken to have cleaned up.
    """
    if not (call and call.failed_at and call.effect != "verified"):
        return []
    later = (each for each in _unasked(record) if each.made_at > call.failed_at and not each.undoes)
    others = (each for each in later if each is not call)
    return [each for each in others if not each.cleanup or each.asked.name == call.asked.name]


def stale_call(record: Record, request: Request) -> e.StepState | None:
    """The call that this one repeats, if it came after an effect that was undone."""
    stale = (each for each in _unasked(record) if each.standing == "stale")
    same = [each for each in stale if request.repeats(each.asked)]
    made_again = (earlier := earlier_call(record, request)) and earlier.effect != "none"
    if made_again or not same:
        return None
    return max(same, key=lambda call: (call.effect == "verified", call.made_at))


def bypassed(record: Record, request: Request, tools: Collection[str]) -> list[e.StepState]:
    """The inherited effects that a new write may stand in for, as under another name or branch.

    There are none once the run has come back to a later call, or made a write that is not just
    an undone one again. A new plan may put a step before its effects, so those count only if
    `tools` has lost theirs.
    """
    earlier = earlier_call(record, request)
    is_new = not earlier or (earlier.bypassing and earlier.effect != "verified")
    if not is_new or record.cancelling or _was_undone(record, request):
        return []
    taken = [it for it in calls_in(record.steps) if it.attempts and it.safety != "read_only"]
    if failed_again := [step for step in taken if step.origin and step.effect == "unknown"]:
        return [step for step in failed_again if step.finished]
    undone = {(it.asked.name, it.asked.digest) for it in record.writes() if it.standing == "undone"}
    taken = [it for it in taken if (it.asked.name, it.asked.digest) not in undone]
    if any(not step.origin or step.made_at > record.inherited_at for step in taken):
        return []
    reached = max((step.made_at for step in taken), default=0)
    return [
        each
        for each in _unasked(record)
        if each.made_at > reached and not (each is earlier or each.undoes or each.cleanup)
        if each.origin != record.event.run_id
        or (each.asked.kind == "tool" and each.asked.name not in tools)
    ]


def _was_undone(record: Record, request: Request) -> bool:
    return any(it.standing == "undone" and request.repeats(it.asked) for it in record.writes())


def repeats_a_doubt(record: Record, request: Request) -> bool:
    """Whether this run has made the very call before, and does not know what came of it."""
    return any(request.repeats(call.asked) for call in record.unknown_calls(request.name))


def left_behind(record: Record, has_workflow: bool) -> list[str]:
    """The tools whose effects an earlier plan or run made, and the run has not come back to."""
    own = record.event.run_id
    calls = (call for call in _unasked(record) if has_workflow or call.origin == own)
    return sorted({it.asked.name for it in calls if not (it.undoes or it.standing == "stale")})


def _unasked(record: Record) -> Iterator[e.StepState]:
    for call in record.inherited.values():
        if call.effect != "none" and call.standing != "undone" and call.asked.kind in _UNDOING:
            yield call


def repeats_an_interrupted_write(record: Record, request: Request) -> bool:
    calls = (call for run in record.interrupted for call in run.steps if call.asked.kind == "tool")
    return any(call.effect == "verified" and request.repeats(call.asked) for call in calls)


def passes_an_interrupted_write(record: Record, request: Request) -> bool:
    """Whether it redoes events for which the tool was called, and has not come to that call."""
    redone = {run.run_id for run in record.interrupted if run.redone}
    if not any(it.origin in redone and request.is_named(it.asked.name) for it in _unasked(record)):
        return False
    return not earlier_call(record, request)


def is_settled(call: e.StepState | None) -> bool:
    """Whether a step that takes it over just takes its result."""
    return bool(call and call.effect == "verified" and not call.standing)


def is_another_call(record: Record, request: Request) -> bool:
    """Whether the tool already has an inherited effect, and this call is not that one."""
    used = [
        call
        for call in calls_in(record.writes())
        if call.effect != "none" and request.is_named(call.asked.name)
        if call.origin and call.made_at <= record.inherited_at
    ]
    if any(call.standing == "undone" and request.repeats(call.asked) for call in used):
        return False
    return any(call.standing != "undone" for call in used) and not earlier_call(record, request)


def in_question(
    record: Record, about_to: e.StepState | None = None
) -> list[tuple[e.StepState, list[e.StepState]]]:
    """Each reused effect that may have been undone, with the calls that may have done that."""
    unasked = [call for call in _unasked(record) if call is not about_to]
    last = max((call.made_at for call in unasked), default=0)
    steps = calls_in(record.steps)
    reused = (s for s in steps if s.origin and s.effect == "verified" and _known(s) < last)
    found = ((step, [each for each in unasked if _may_undo(each, step)]) for step in reused)
    return [(step, suspects) for step, suspects in found if suspects]


def _may_undo(later: e.StepState, call: e.StepState) -> bool:
    return later.made_at > _known(call) and call.asked.name in (later.undoes or [call.asked.name])


def _known(call: e.StepState) -> int:
    """The last time at which its effect is known to have stood."""
    return max(call.made_at, call.confirmed_at or 0)
