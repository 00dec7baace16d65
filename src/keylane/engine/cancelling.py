"""Cancelling a workflow: its `except CancelledError` and `finally` blocks run, with their steps.

    deferred  it awaits calls in an `except` block, so it is already undoing its work, and goes on
    stopping  its open steps are interrupted or finish, and their outcomes are withheld
    raised    CancelledError was raised. Its handlers have until the deadline

Each stage is stored, so a crash repeats none.
"""

from collections.abc import Callable

from keylane.engine.replay import Replay
from keylane.errors import StopProcessing
from keylane.journal import entries as e
from keylane.journal.failures import describe
from keylane.journal.record import Record

FORCED = "an operator ended the run first"
_Steps = list[tuple[str, str]]


def may_have_handlers(record: Record) -> bool:
    """For a run of a workflow."""
    if record.forced or record.timed_out or record.replanning or not record.steps:
        return False
    return not (record.suspended and record.suspended.bare)


def cut_short(record: Record, why: str) -> str | None:
    """Why a run that is ended at once leaves its compensation unfinished, if it does."""
    return why if record.cancelling and record.cancelling.stage != "stopping" else None


def handed_first(record: Record, at: int, rehearse: Callable[[Record], Replay]) -> tuple[int, ...]:
    """The calls that returned while the run stopped, if the code is to see them before the cancel.

    It should, or a charge that was in flight would never reach the `try` that refunds it. But not
    if that takes it out of reach of its handlers, or into a `finally` that the cancel then cuts.
    """
    calls = (each for each in record.withheld if record.steps[each.step].asked.kind == "tool")
    if not (returned := tuple(each.step for each in calls if not each.failure)):
        return ()

    def outcome(handed: tuple[int, ...]) -> tuple[_Steps, _Steps]:
        """The steps that it would ask for before the cancel, and after."""
        trial = record.fork()
        trial.apply(e.Cancelling(at, "raised", None, handed))
        first = rehearse(trial).first_handler
        asked = [(step.asked.kind, step.asked.name) for step in trial.steps]
        first = len(asked) if first is None else first
        return asked[len(record.steps) : first], asked[first:]

    (_, at_once), (following, later) = outcome(()), outcome(returned)
    return () if at_once and (not later or at_once[0] in following) else returned


def error_of(replay: Replay) -> BaseException | None:
    """What a handler raised."""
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
    return None if replay.over else "a handler awaits something that is not a step"
