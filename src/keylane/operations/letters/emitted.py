"""The dead letter of an emitted record: its headers, and the records that replay it."""

from confluent_kafka import KafkaError

from keylane.journal import emits
from keylane.journal.changes import Emit, Outgoing
from keylane.messages.dead_letters import EMIT_ROLE
from keylane.messages.events import EVENT_ID_HEADER
from keylane.operations.dead_letters import Stored, letter_fields
from keylane.settings import Settings
from keylane.streams.handler import Headers


def letter_headers(settings: Settings, emit: Emit, number: int, reason: str) -> Headers:
    fields = {
        "reason": reason,
        # Under the environment's prefix, so that no release takes it for a source topic's event.
        "topic": settings.topic("emits"),
        "partition": 0,
        "offset": number,
        "timestamp": emit.at // 1000,
        "role": f"{EMIT_ROLE}.{emit.topic}",
        "agent": emit.agent,
        "run-id": emit.run_id,
        "operation-id": emit.id,
    }
    return [(f"keylane-{name}", str(value).encode()) for name, value in fields.items()]


def lacks_key(key: bytes | None, rejection: KafkaError) -> bool:
    return key is None and rejection.code() == KafkaError.INVALID_RECORD


def operation_id(stored: Stored) -> str:
    return letter_fields(stored.message).get("operation-id", "")


def own_headers(stored: Stored) -> Headers:
    """Those that the record was emitted with."""
    return [
        (name, value)
        for name, value in stored.headers
        if name == EVENT_ID_HEADER or not name.startswith("keylane-")
    ]


def replay_receipt(stored: Stored) -> Outgoing:
    letter, id = stored.letter, operation_id(stored)
    names = letter.run_id or "", "".join(letter.agents), letter.outbound_topic or ""
    at = ((stored.origin.timestamp or 0) + 1) * 1000  # the letter has it to the millisecond
    return emits.receipt(Emit(id, *names, at), "replayed")
