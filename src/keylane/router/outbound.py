"""Outbound connectors: copying results to a user's topic, under the inbound message's key."""

from collections.abc import Mapping, Sequence, Set

import msgspec
from confluent_kafka import Message

from keylane.messages.results import SOURCE_KEY_HEADER
from keylane.router.positions import Deliver
from keylane.streams.clients import problems
from keylane.streams.handler import Output
from keylane.streams.output import headers_of


class _ResultSummary(msgspec.Struct, gc=False):
    agent_name: str
    status: str


_decode = msgspec.json.Decoder(_ResultSummary).decode


class Outbound:
    def __init__(self, topic: str, statuses: Mapping[str, Set[str]]) -> None:
        """`statuses`: for each agent, those of the results that the topic gets."""
        self._topic = topic
        self._statuses = statuses

    def prepare(self, sources: Sequence[str]) -> None:
        """A topic that is missing shows when it is written to."""

    def deliver_from(self, topic: str) -> Deliver:
        return self._deliver

    def _deliver(self, message: Message, agents: Sequence[str], out: Output, now: int) -> None:
        value = message.value()
        try:
            outcome = _decode(value or b"")
        except (ValueError, RecursionError) as error:
            event = "Skipping a record of the results topic that is not a result"
            problems.report(event, event, offset=message.offset(), cause=str(error))
            return
        if outcome.agent_name in agents and outcome.status in self._statuses[outcome.agent_name]:
            key = outbound_key(message)
            if cause := out.rejection(self._topic, key, value):
                size = len(key or b"") + len(value or b"")
                reason = (
                    f"{self._topic} rejects the result, of {size:,} bytes with its key: {cause}"
                )
                out.dead_letter(message, reason, [("keylane-agent", outcome.agent_name.encode())])
            else:
                out.send(self._topic, key, value)


def outbound_key(result: Message) -> bytes | None:
    """Without an inbound key it keeps its own, the run id: a compacted topic needs one."""
    return dict(headers_of(result)).get(SOURCE_KEY_HEADER, result.key())
