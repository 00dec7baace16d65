"""The records on the internal `events` topic: events that were sent or replayed.

The value is the event's own bytes. The key is the agent's name, which keeps one agent's events in
order. The event's own headers are the record's, and all else is in one more header.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

ENVELOPE_HEADER = "keylane-envelope"
# On a source topic: the event's id, unless the connector names a path to it.
EVENT_ID_HEADER = "keylane-event-id"
# On a dead letter, and on its replay: the value and the key as JSON, where a format has read them.
# They are for those who have no project. A replay decodes the original bytes anew.
DECODED_HEADER = "keylane-decoded"
DECODED_KEY_HEADER = "keylane-decoded-key"
# On a dead letter that concerns a signal's connector: each agent, with that signal's name or null.
SIGNALS_HEADER = "keylane-signals"
# On `replays`, before the run id of a replayed event that `when` left out. The record is a
# tombstone, which tells those who are reading and then clears itself away.
FILTERED = b"filtered/"


class Origin(Struct, frozen=True, gc=False):
    """The message that first carried an event. `timestamp` is Kafka's, in milliseconds."""

    topic: str
    partition: int
    offset: int
    timestamp: int | None
    key: bytes | None


class Address(Struct, frozen=True, omit_defaults=True, gc=False):
    """Makes a record a signal for a key, whose value is the record's."""

    name: str
    key: str
    keep_for: float
    by: str
    lane: str | None = None  # of one that has been routed before, whose `key` may be cut short


class Envelope(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    v: Literal[1, 2]  # 2 for a signal
    agent: str
    run_id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    event_id: bytes | None = None
    origin: Origin | None = None  # of an event that is replayed from a source topic
    restored_at: int | None = None  # a restore then may have forgotten an earlier replay
    signal: Address | None = None
    signal_name: str | None = None  # of the connector through which its record is to go again
    sent_by: str | None = None  # the name of the send token
