"""Sending a signal to a key in a test: directly, or as a connector would."""

from typing import Any

from keylane.clock import SECOND
from keylane.errors import UsageError
from keylane.ids import new_run_id
from keylane.journal.changes import as_text
from keylane.journal.values import decode
from keylane.lanes.payloads import BadEvent, Payload
from keylane.lanes.signals import signal_for
from keylane.lanes.submits import LaneRules
from keylane.messages.events import Address, Origin
from keylane.operations.signals.storing import decision_of
from keylane.project.model import Connector
from keylane.router.signals import SignalRule
from keylane.testing.signals.store import Row

_NOWHERE = Origin("", 0, 0, None, None)


def row_for(rules: LaneRules, address: Address, value: bytes, now: int) -> Row:
    """As the router and the intake would make it."""
    try:
        signal = signal_for(rules, address, value, new_run_id(), now, _NOWHERE, None)
    except BadEvent as fault:
        raise UsageError(f"{fault}.") from None
    event, until = signal.event, now + int(signal.keep_for * SECOND)
    shown = {
        "agent_name": event.agent,
        "key": event.key,
        "name": signal.name,
        "value": decode(value),
    }
    return Row(event.run_id, event.lane, signal.name, as_text(decision_of(signal)), until, shown)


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
