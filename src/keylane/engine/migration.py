"""Fits a quarantined run's stored steps to a new definition, through the user's function."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from keylane.artifacts.folder import ArtifactError
from keylane.engine import tracebacks
from keylane.engine.execution import Execution
from keylane.engine.values import StoreWaitEnded
from keylane.errors import KeylaneError, StepFailed
from keylane.journal import entries as e
from keylane.journal.failures import describe
from keylane.journal.logs import Speaker
from keylane.journal.requests import Request
from keylane.journal.values import decode, shown

TIMEOUT = 60


@dataclass
class StoredStep:
    """One step of a run, as a migration function sees it.

    `kind` is `tool`, `approval`, `signal`, `sleep`, `file`, `model`, `notify`, `emit` or the name
    of a hook. `name` is the tool's reference, the signal's name or the topic. One that the function
    makes itself counts as done, with its `result`.
    With `arguments=None`, any arguments match.
    """

    kind: str
    name: str = ""
    arguments: dict[str, Any] | None = None
    result: Any = None
    done: bool = True
    number: int | None = field(default=None, repr=False)  # its place in the record


async def migrate(execution: Execution, reference: str) -> None:
    record = execution.record
    function = execution.host.project.function("migrations", reference)
    before = [await _opened(execution, step) for step in record.steps]
    given = [await _opened(execution, step) for step in record.steps]
    arguments = given, decode(record.payload)
    who = Speaker(execution.recorder.log, name=reference)
    try:
        call = await execution.host.executor.answer(function, arguments, TIMEOUT, who)
        if call.error is not None:
            tracebacks.report(execution.recorder, call.error, f"the migration {reference}")
            raise StepFailed(describe(call.error))
        steps = [
            await _stored(execution, number, step, before)
            for number, step in enumerate(_checked(call.value))
        ]
    except TimeoutError:
        raise KeylaneError(f"the migration {reference} took over {TIMEOUT} s") from None
    except StoreWaitEnded:
        raise
    except StepFailed as error:
        raise KeylaneError(f"the migration {reference} failed: {error}") from None
    rewrite(execution, steps)


def rewrite(execution: Execution, steps: list[e.StepState]) -> None:
    """Replace the run's steps. The effects of those left out stay in its ledger."""
    record, recorder = execution.record, execution.recorder
    kept_waits = {step.wait for step in steps}
    kept_calls = {step.asked.operation_id for step in steps}
    left_out = []
    recorder.withdraw_questions()
    for step in record.steps:
        kept = step.asked.operation_id in kept_calls if step.asked.operation_id else False
        if not (kept or step.finished or (step.wait and step.wait in kept_waits)):
            recorder.give_up(step, "its worker was lost")
        if not kept and step.attempts and step.safety != "read_only":
            left_out.append(record.inheritable(step))
    recorder.add(e.Rewritten(recorder.stamp(), steps, left_out))


def _checked(steps: object) -> list[StoredStep]:
    if not isinstance(steps, list) or not all(isinstance(step, StoredStep) for step in steps):
        raise StepFailed("it must return a list of StoredStep")
    numbers = [step.number for step in steps if step.number is not None]
    if len(numbers) != len(set(numbers)):
        raise StepFailed("it returned one stored step twice")
    return steps


async def _opened(execution: Execution, step: e.StepState) -> StoredStep:
    asked, outcome = step.asked, step.finished
    request = execution.record.request(step) if step.attempts else e.NOTHING
    arguments = await _value(execution, request)
    result = await _value(execution, outcome.result) if outcome else None
    return StoredStep(asked.kind, asked.name, arguments, result, bool(outcome), asked.step)


async def _value(execution: Execution, value: e.Stored) -> Any:
    """A lost artifact is shown by its reference, so that a migration can leave its step out."""
    try:
        return execution.values.load(await execution.values.fetch(value))
    except ArtifactError:
        return shown(value)


async def _stored(
    execution: Execution, number: int, step: StoredStep, before: list[StoredStep]
) -> e.StepState:
    was = None if step.number is None else before[step.number]
    if step.number is None:
        state = e.StepState(e.Asked(execution.recorder.stamp(), number, step.kind, step.name))
    else:
        state = execution.record.steps[step.number]
    asked = structs.replace(state.asked, step=number, kind=step.kind, name=step.name)
    if not was or step.arguments != was.arguments:
        if was and not was.done and state.effect != "none" and step.arguments is not None:
            raise StepFailed(f"the call to {was.name} was already made with other arguments")
        request = None if step.arguments is None else Request.of(step.name, step.arguments)
        digest, defaults = (request.digest, request.defaults) if request else (None, ())
        asked = structs.replace(asked, digest=digest, defaults=defaults)
    outcome = state.finished
    if not was or (outcome and step.result != was.result):
        result = await execution.values.store(step.result, "its result", exact=True)
        outcome = e.Finished(0, number, result, context=outcome.context if outcome else None)
    if outcome:
        # Outcomes are handed back in the order of the list that the function returned.
        outcome = structs.replace(outcome, step=number, at=_time_of(execution, number))
    return structs.replace(state, asked=asked, finished=outcome)


def _time_of(execution: Execution, number: int) -> int:
    record = execution.record
    if number < len(record.outcomes):
        return record.outcomes[number].at
    return execution.recorder.stamp()
