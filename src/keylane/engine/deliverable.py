"""Runs an agent's deliverable check. The run still has its key, so no successor can interfere."""

from collections.abc import Mapping
from typing import Any

import structlog

from keylane.artifacts.folder import ArtifactError
from keylane.clock import SECOND
from keylane.engine import tracebacks
from keylane.engine.execution import Execution
from keylane.engine.host import Host
from keylane.engine.kept_state import keeping
from keylane.errors import TransientError
from keylane.evidence import Checked
from keylane.journal import effects
from keylane.journal import entries as e
from keylane.journal.guardrails import block_of
from keylane.journal.logs import Speaker
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.journal.values import decode, digest
from keylane.scrubbing import scrub

MAX_EVIDENCE_LENGTH = 200
CANCEL_SECONDS = 0.25  # how soon a pause notices a cancel
NO_ANSWER = "the check did not answer"

log = structlog.get_logger()


async def check(execution: Execution, output: Any, added: dict[str, Any]) -> None:
    record, recorder = execution.record, execution.recorder
    name = execution.agent.spec.health.deliverable
    assert name
    await execution.save()
    context = record.event.context_with(added) | {"payload": decode(record.payload)}
    answer = await _ask(execution, name, (output, context))
    if isinstance(answer, str):
        entry = e.Delivered(recorder.stamp(), name, False, answer, answered=False)
    else:
        found = answer.passed, answer.evidence, answer.confidence
        entry = e.Delivered(recorder.stamp(), name, *found)
    recorder.add(entry)
    recorder.reporter.delivered(entry)


async def _ask(execution: Execution, name: str, arguments: tuple[Any, ...]) -> Checked | str:
    """The check's answer, or why it could not be made."""
    agent, recorder, tries = execution.agent, execution.recorder, 0
    assert agent.deliverable
    limit, who = agent.spec.health.stuck_after, Speaker(recorder.log, name=name)
    while True:
        tries += 1
        try:
            call = await execution.host.executor.answer(agent.deliverable, arguments, limit, who)
        except TimeoutError:
            return Checked(False, NO_ANSWER) if tries == 1 else NO_ANSWER
        if not call.failed:
            return _as_checked(call.value)
        error = call.error
        if isinstance(error, TransientError) and await _back_off(execution, error, tries):
            continue
        if error is not None:
            tracebacks.report(recorder, error, f"the check {name}")
        raised = f"the check raised {type(error).__name__}"
        return raised if isinstance(error, TransientError) else Checked(False, raised)


async def _back_off(execution: Execution, error: TransientError, tries: int) -> bool:
    """Wait for the next try, if there is to be one. The run keeps its key and its slot."""
    spec, host, reporter = execution.agent.spec, execution.host, execution.recorder.reporter
    options, wish = spec.retry_options, error.retry_after
    wish = wish if isinstance(wish, int | float) and wish > 0 else None
    delay = effects.backoff(tries, options.initial_delay, options.max_delay, wish)
    is_open = not execution.record.ended
    left = execution.time_left() if is_open else None
    if tries >= options.attempts or delay > max(options.max_delay, spec.health.stuck_after):
        return False
    if left is not None and delay >= left:
        return False
    until = host.now() + int(delay * SECOND)
    if is_open:
        reporter.check_paused(until)
        await execution.save()
    while (rest := (until - host.now()) / SECOND) > 0 and not execution.values.cancelled:
        await host.sleep(min(rest, CANCEL_SECONDS))
    if is_open:
        reporter.check_paused(None)
        await execution.save()
    await host.confirm_lease()
    return not execution.values.cancelled


async def recheck(host: Host, run_id: str) -> bool | None:
    """A completed run's check, at an operator's request. Says whether it failed, if it ran."""
    if not (rows := await host.journal(run_id)):
        return None
    record = Record(rows)
    if not (agent := await host.agent_named(record.event.agent)):
        log.warning("the project no longer has the agent", agent=record.event.agent, run_id=run_id)
        return None
    if not (agent.deliverable and record.ended):
        log.warning("the agent has no deliverable check", agent=agent.name, run_id=run_id)
        return None
    if block_of(record):
        return None
    execution = Execution(host, agent, Recorder(record, host.now, host.worker))
    values = execution.values
    added: dict[str, Any] = {}
    try:
        for outcome in record.outcomes:
            if outcome.context:
                added |= values.load(await values.fetch(outcome.context))
        output = values.load(await values.fetch(record.ended.output))
    except ArtifactError as error:
        log.warning("the run cannot be checked again", run_id=run_id, cause=str(error))
        return None
    await check(execution, output, added | keeping.for_the_check(record))
    await execution.save()
    return record.check_failed


def _as_checked(answer: object) -> Checked:
    """Only a plain yes passes: a truthy error message or a coroutine is no proof."""
    if isinstance(answer, Mapping) and "passed" in answer:
        answer = Checked(answer["passed"], answer.get("evidence"), answer.get("confidence"))
    elif not isinstance(answer, Checked):
        answer = Checked(answer)  # type: ignore[arg-type]
    if type(answer.passed).__name__ != "bool":  # by name, for NumPy's
        return Checked(False, f"the check returned {type(answer.passed).__name__}, not a bool")
    confidence = answer.confidence
    if confidence is not None and not (
        isinstance(confidence, int | float) and 0 <= confidence <= 1
    ):
        return Checked(False, "the check's confidence is not between 0 and 1")
    evidence = None if answer.evidence is None else scrub(_as_text(answer.evidence))
    if evidence and not (len(evidence) <= MAX_EVIDENCE_LENGTH and evidence.isprintable()):
        evidence = digest(evidence.encode(errors="backslashreplace"))
    return Checked(bool(answer.passed), evidence or None, confidence)


def _as_text(evidence: object) -> str:
    try:
        return str(evidence)
    except BaseException:  # it is too deep or too long, or its own `__str__` raised
        return type(evidence).__name__
