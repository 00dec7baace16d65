"""The command that asks for a child, or the reason why there can be none."""

from typing import Any

from msgspec import structs

from keylane.errors import ArgumentError, StepFailed
from keylane.ids import first_id_at
from keylane.journal.record import Record
from keylane.lanes import keys
from keylane.lanes.payloads import BadEvent, Payload
from keylane.lanes.submits import rules_of, submit_for
from keylane.messages.commands import Event, Parent, Submit
from keylane.messages.traces import step_span_id
from keylane.project.annotations import EVENTS, ORIGIN
from keylane.project.model import Agent
from keylane.project.renames import Names

MAX_DEPTH = 16  # of a child below the run that has no parent
MAX_PAYLOAD_BYTES = 1_000_000


def child_run_id(at: int, unique: str) -> str:
    """It sorts by the time at which the child is sent. `unique` is a digest."""
    return first_id_at(at) + unique[:18]


def parent_of(event: Event, link: str, delayed: bool = False) -> Parent:
    """A delayed child begins a new count, so that an agent can schedule its own next run."""
    above = None if delayed else event.parent
    root, depth = (above.root, above.depth + 1) if above else (event.run_id, 1)
    return Parent(event.run_id, event.agent, root, depth, link)


def inherited_doubt(parent: Record, delayed: bool = False) -> int | None:
    """The restore that may have forgotten the same child, asked for under another id.

    Doubt that a child only inherited does not cross a delay, or a chain would have it for good.
    """
    event = parent.event
    if delayed and event.parent and parent.restores == (event.restored_at,):
        return None
    return max(parent.restores, default=None)


def child_submit(
    record: Record,
    link: str,
    asked_at: int,
    agent: Agent,
    names: Names,
    sent: bytes,
    run_id: str,
    at: int,
    delayed: bool,
) -> Submit:
    """`asked_at` is the time of the parent's step. Raises `StepFailed`."""
    parent = record.event
    if (above := parent_of(parent, link, delayed)).depth > MAX_DEPTH:
        raise StepFailed(
            f"{agent.name} was not started: children may be nested {MAX_DEPTH} deep, and this run "
            "is at that depth"
        )
    try:
        payload = Payload(sent, None, MAX_PAYLOAD_BYTES)
        if not isinstance(payload.value.get(ORIGIN, {}), dict):
            raise BadEvent(f"its {ORIGIN} is not that of an event")
        _check(agent, payload.value)
    except (BadEvent, ArgumentError) as error:
        cause = str(error).replace("the event", "it", 1)
        raise StepFailed(f"{agent.name} cannot take this payload: {cause}") from None
    trace = parent.trace
    submit = submit_for(
        rules_of(agent, names),
        payload,
        run_id,
        at,
        keys.event_id_digest(link.encode()),
        MAX_PAYLOAD_BYTES,
        announced=True,
        parent=above,
        restored_at=inherited_doubt(record, delayed),
        trace=trace and structs.replace(trace, parent=step_span_id(parent.run_id, asked_at)),
    )
    if submit.event.tenant is not None:
        return submit
    return structs.replace(submit, event=structs.replace(submit.event, tenant=parent.tenant))


def _check(agent: Agent, value: dict[str, Any]) -> None:
    """Against its annotation, unless middleware or a guardrail may change the payload first."""
    if agent.spec.collects:
        value = value | {EVENTS: [value]}
    while not (agent.middleware_before or agent.spec.guardrails):
        if not agent.members:
            if not agent.payload_annotation.takes_anything:
                agent.payload_annotation.parse(value)
            return
        agent = agent.members[0]
