"""Cancelling a workflow: its `except CancelledError` and `finally` blocks run, with their steps.

    deferred  it is already undoing its work, as in an `except` block. Only those steps go on
    stopping  its open steps are interrupted or finish, and their outcomes are withheld
    raised    CancelledError was raised. Its handlers have until the deadline

Each stage is stored, so a crash repeats none.
"""

from collections.abc import Callable

from keylane.engine.replay import CALLS, Replay
from keylane.errors import StepFailed, StopProcessing
from keylane.journal import entries as e
from keylane.journal import ledger
from keylane.journal.failures import describe
from keylane.journal.record import Record

FORCED = "an operator ended the run first"


def may_have_handlers(record: Record) -> bool:
    """For a run of a workflow."""
    if record.forced or record.timed_out or record.replanning or not record.steps:
        return False
    return not (record.suspended and record.suspended.bare)


def cut_short(record: Record, why: str) -> str | None:
    """Why a run that is ended at once leaves its compensation unfinished, if it does."""
    return why if record.cancelling and record.cancelling.stage != "stopping" else None


def unreached(record: Record, has_workflow: bool) -> str | None:
    """A run's handlers know nothing of the inherited effects that its code has yet to come to."""
    if tools := ledger.left_behind(record, has_workflow):
        if not record.inherited_at:
            return f"{', '.join(tools)} was called for its events before a restart"
        return f"it had called {', '.join(tools)} before it was retried, replanned or migrated"
    return None


def next_stage(
    replay: Replay, at: int, deadline: int, rest: bool, rehearse: Callable[[Record], Replay]
) -> e.Cancelling | None:
    """If one is due. At `rest`, no step is open."""
    record = replay.recorder.record
    stage = record.cancelling
    if replay.over or (stage and stage.stage == "raised"):
        return None
    if stage and stage.stage == "stopping":
        return _raised(record, at, deadline, rehearse) if rest and not replay.wanted else None
    limit = (stage.deadline if stage else None) or deadline
    if any(_may_finish(record, step, limit) for step in replay.open_cleanups):
        return None if stage else e.Cancelling(at, "deferred", deadline)
    return e.Cancelling(at, "stopping")


def _may_finish(record: Record, step: e.StepState, limit: int) -> bool:
    """An approval of a call counts: it then fails, which is reported."""
    if step.asked.kind == "sleep":
        return not step.wait or (record.waits[step.wait].opened.deadline or 0) < limit
    return step.asked.kind in CALLS or (step.asked.kind == "approval" and bool(step.asked.name))


def _raised(
    record: Record, at: int, deadline: int, rehearse: Callable[[Record], Replay]
) -> e.Cancelling:
    """The code sees the calls that returned while it stopped, and only then the cancel.

    Otherwise a charge that was in flight would never reach the `try` that refunds it. But the
    cancel comes first if the results would lead into a `finally`, or out of the handlers' reach.
    """
    kinds = "tool", e.EMIT, *e.CHILDREN
    calls = (each for each in record.withheld if record.steps[each.step].asked.kind in kinds)
    if not (returned := tuple(each.step for each in calls if not each.failure)):
        return e.Cancelling(at, "raised", deadline)

    def outcome(handed: tuple[int, ...]) -> tuple[list[str], list[str]]:
        """The steps that it would ask for before the cancel, and after."""
        trial = record.fork()
        trial.apply(e.Cancelling(at, "raised", None, handed))
        first = rehearse(trial).first_handler
        first = len(trial.steps) if first is None else first
        return _asked(trial.steps[len(record.steps) : first]), _asked(trial.steps[first:])

    (_, at_once), (following, later) = outcome(()), outcome(returned)
    if at_once and at_once[0] in following:
        return e.Cancelling(at, "raised", deadline)
    if at_once and not later:
        writes = (number for number in returned if record.steps[number].effect == "verified")
        return e.Cancelling(at, "raised", deadline, unseen=tuple(writes))
    return e.Cancelling(at, "raised", deadline, returned)


def _asked(steps: list[e.StepState]) -> list[str]:
    """Without timers, which all look alike, unless there is nothing else."""
    asked = [f"{step.asked.kind} {step.asked.name} {step.asked.digest}" for step in steps]
    return [each for each in asked if not each.startswith("sleep")] or asked


def error_of(replay: Replay) -> BaseException | None:
    """What a handler raised."""
    if replay.loop.overrun:
        return StepFailed(replay.loop.overrun.error)
    ended = (task for task in replay.cancelled_tasks if task.done() and not task.cancelled())
    errors = (task.exception() for task in ended)
    return next((e for e in errors if e is not None and not isinstance(e, StopProcessing)), None)


def unfinished(record: Record, replay: Replay) -> str | None:
    """Why the handlers did not do all that they set out to. A failure that they caught counts."""
    first = len(record.steps) if replay.first_handler is None else replay.first_handler
    for step in record.steps:
        number, outcome = step.asked.step, step.finished
        if not (outcome and outcome.failure in ("failed", "rejected")):
            continue
        cleanup = number in replay.cleanups and outcome.at > record.cancel_began_at
        if step.asked.kind != "notify" and (number >= first or cleanup):
            return outcome.error
    if (error := error_of(replay)) is not None:
        return describe(error)
    if replay.cut_cleanup:
        return "the cancel came while it waited in an `except` or `finally` block"
    undone = {name for step in record.steps[first:] for name in step.undoes}
    for number in record.cancelling.unseen if record.cancelling else ():
        if (name := record.steps[number].asked.name) not in undone:
            return f"{name} took effect as the run was cancelled, and its handlers ran without it"
    return None if replay.over else "a handler awaits something that is not a step"
