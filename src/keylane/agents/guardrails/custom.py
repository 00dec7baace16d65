"""A guardrail of the project's own."""

from contextlib import suppress
from typing import Any

from keylane.agents.guardrails.rules import Violation
from keylane.agents.guardrails.subject import Subject
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.evidence import GuardrailResult
from keylane.journal.failures import storable
from keylane.journal.values import decode, encode
from keylane.project.fields.guardrails import MAX_MESSAGE_LENGTH
from keylane.project.tools import Function

MAX_DETAILS_BYTES = 16 * 1024


async def check(step: Step, steps: Steps, function: Function, subject: Subject) -> Violation | None:
    context, timeout = steps.context(), steps.agent.spec.retry_options.attempt_timeout
    result = await step.invoke(function, (subject.text, context), timeout=timeout)
    step.context = await context.stored(step.values)
    if not isinstance(result, GuardrailResult):
        return Violation(f"it returned {type(result).__name__}, not a GuardrailResult")
    if (kind := type(result.passed).__name__) != "bool":  # by name, for NumPy's
        return Violation(f"its `passed` is {kind}, not a bool")
    if result.passed:
        return None
    message = storable(str(result.message), MAX_MESSAGE_LENGTH) if result.message else None
    return Violation("it did not pass", message, _kept(result.details))


def _kept(details: object) -> Any:
    with suppress(StepFailed):
        if len(data := encode(details, "the details")) <= MAX_DETAILS_BYTES:
            return decode(data)
    return "left out: they are not JSON, or are over 16 KiB"
