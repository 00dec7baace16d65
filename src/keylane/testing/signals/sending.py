"""Sending a signal to a key in a test: directly, or as a connector would."""

from typing import Any

from keylane.clock import SECOND
from keylane.errors import UsageError
from keylane.ids import new_run_id
from keylane.journal.changes import as_text
from keylane.journal.values import decode
from keylane.lanes.payloads import BadEvent, Payload
from keylane.lanes.signals import signal_for
from keylane.lanes.submits import rules_of
from keylane.messages.events import Address, Origin
from keylane.operations.decisions import decision_detail
from keylane.operations.signals.storing import decision_of
from keylane.project.model import Connector
from keylane.router.signals import SignalRule
from keylane.testing.environment import Environment
from keylane.testing.signals.store import Row


def send(environment: Environment, agent: str, address: Address, value: bytes) -> str | None:
    """Returns the id of the run whose wait it has decided, if any."""
    memory, found = environment.memory, environment.agents[environment.new_event(agent).agent]
    rules, origin = rules_of(found, environment.names), Origin("", 0, 0, None, None)
    try:
        signal = signal_for(rules, address, value, new_run_id(), memory.now(), origin, None)
    except BadEvent as fault:
        raise UsageError(f"{fault}.") from None
    event, decision = signal.event, decision_of(signal)
    shown = {"agent_name": event.agent, "key": event.key, "name": signal.name}
    until = event.at + int(signal.keep_for * SECOND)
    shown["value"] = decode(value)
    row = Row(event.run_id, event.lane, signal.name, as_text(decision), until, shown)
    if not (wait := memory.signals.keep(row, memory.open_waits())):
        return None
    wait.decision = row.decision
    memory.note(wait.waiter, "signalled", **decision_detail(wait, decision))
    return wait.waiter


def address_in(connector: Connector, text: bytes) -> Address | None:
    """Of a payload. None if the connector's `when` leaves it out."""
    spec = connector.spec
    if not spec.signal:
        raise UsageError(f"The connector {spec.name} has no `signal`.")
    value: dict[str, Any] = decode(text)
    if connector.when and not connector.when.holds(input=value):
        return None
    try:
        key = SignalRule(spec).key_in(Payload(text, value["_kafka"], len(text)))
    except BadEvent as fault:
        raise UsageError(f"It would be a dead letter: {fault}.") from None
    return Address(spec.signal.name, key, spec.signal.keep_for, spec.name)
