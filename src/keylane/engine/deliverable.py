"""Runs an agent's deliverable check. The run still has its key, so no successor can interfere."""

from collections.abc import Mapping
from typing import Any

from keylane.engine.execution import Execution
from keylane.evidence import Checked
from keylane.journal import entries as e
from keylane.journal.values import decode, digest
from keylane.scrubbing import scrub

MAX_EVIDENCE_LENGTH = 200


async def check(execution: Execution, output: Any, added: dict[str, Any]) -> None:
    agent, record, caller = execution.agent, execution.record, execution.host.caller
    assert agent.deliverable and agent.spec.health.deliverable
    await execution.save()
    context = added | record.event.context() | {"payload": decode(record.admission.payload)}
    try:
        call = await caller.answer(
            agent.deliverable, (output, context), agent.spec.health.stuck_after
        )
    except TimeoutError:
        answer = Checked(False, "the check did not answer")
    else:
        raised = Checked(False, f"the check raised {type(call.error).__name__}")
        answer = raised if call.failed else _understood(call.value)
    recorder, name = execution.recorder, agent.spec.health.deliverable
    entry = e.Delivered(recorder.stamp(), name, answer.passed, answer.evidence, answer.confidence)
    recorder.add(entry)
    recorder.reporter.delivered(entry)


def _understood(answer: object) -> Checked:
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
    evidence = None if answer.evidence is None else scrub(str(answer.evidence))
    if evidence and not (len(evidence) <= MAX_EVIDENCE_LENGTH and evidence.isprintable()):
        evidence = digest(evidence.encode(errors="backslashreplace"))
    return Checked(bool(answer.passed), evidence or None, confidence)
