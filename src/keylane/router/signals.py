"""From a record to the `Signal` for its key."""

import msgspec

from keylane.lanes.keys import DotPath
from keylane.lanes.payloads import BadEvent, Payload, parse
from keylane.lanes.signals import signal_for
from keylane.lanes.submits import LaneRules
from keylane.messages.commands import Signal
from keylane.messages.events import Address, Envelope, Origin
from keylane.project.fields.connectors import ConnectorSpec
from keylane.router.decoding import Record
from keylane.router.watching import hint


class SignalRule:
    """Of a connector that has a `signal`."""

    def __init__(self, connector: ConnectorSpec) -> None:
        assert connector.signal
        self.spec, self._connector = connector.signal, connector
        self._path = DotPath(self.spec.key)

    def key_in(self, payload: Payload) -> str:
        """Raises `BadEvent`."""
        if (key := payload.key_at(self._path)) is None:
            found = hint(payload.value, self.spec.key.split("."), self._connector.format)
            raise BadEvent(f"the signal's key {self.spec.key} finds nothing. {found.rstrip('.')}")
        return key

    def of(
        self,
        rules: LaneRules,
        payload: Payload,
        origin: Origin,
        signal_id: str,
        at: int,
        event_id: bytes | None,
        replayed: bool,
    ) -> Signal:
        name, dedupe_for = self._connector.name, self._connector.dedupe_for
        address = Address(self.spec.name, self.key_in(payload), self.spec.keep_for, name)
        terms = signal_id, at, origin, event_id, dedupe_for, replayed
        return signal_for(rules, address, payload.text, *terms, connector_id=name)


def sent_signal(
    rules: LaneRules, envelope: Envelope, record: Record, limit: int, at: int
) -> Signal:
    """Of a record of `events`. One that has been routed before has grown by its `_kafka`."""
    assert envelope.signal
    if envelope.signal.lane:
        value = record.value
        try:
            msgspec.json.decode(value, type=msgspec.Raw)
        except (ValueError, RecursionError):
            raise BadEvent("the signal's value is not JSON") from None
    else:
        value = parse(record.value, limit)[0]
    terms = envelope.run_id, at, record.origin, envelope.event_id
    return signal_for(rules, envelope.signal, value, *terms, announced=True)
