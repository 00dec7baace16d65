"""Calls that outlive their step: a retry, a replan or a migration must not make them again."""

from msgspec import structs

from keylane.runs import entries as e
from keylane.runs.record import Record
from keylane.runs.step import Step


def inheritable(call: e.StepState, record: Record) -> e.StepState:
    """The call as a later step takes it over: with its effect, and with fresh attempts."""
    phase = "again" if call.phase in ("refused", "denied") else call.phase
    return structs.replace(
        call,
        finished=None,
        wait=None,
        failures=0,
        phase=phase,
        not_before=None if phase == "again" else call.not_before,
        request=record.request(call) if call.effect == "unknown" else call.request,
        origin=call.origin or record.event.run_id,
    )


def unknown_calls(record: Record, tool: str) -> list[e.StepState]:
    """This run's calls to the tool that failed with their effect unknown."""
    return [
        step
        for step in record.steps
        if step.effect == "unknown" and step.finished and step.asked.name == tool
    ]


async def await_resolution(step: Step, tool: str, request: str) -> object:
    """Wait until an operator has resolved those calls.

    If one of them had these very arguments and did happen, return its result, in a list.
    """
    recorder, values = step.recorder, step.execution.values
    results = []
    for call in unknown_calls(recorder.record, tool):
        decision = await step.decision(call.effect_token)
        recorder.close_wait(call.effect_token, decision)
        if decision.outcome == "not_happened":
            recorder.advance(call, "denied", state="none", evidence="operator")
        else:
            recorder.advance(
                call, "verified", state="verified", evidence="operator", result=decision.value
            )
    for call in recorder.record.steps:
        same = (call.asked.name, call.asked.digest) == (tool, request)
        if same and call.evidence == "operator" and call.effect == "verified":
            results = [values.load(await values.fetch(call.result))]
    return results
