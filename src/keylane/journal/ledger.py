"""Calls that outlive their step: a retry, a replan or a migration must not make them again."""

from msgspec import structs

from keylane.journal import entries as e
from keylane.journal.record import Record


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
