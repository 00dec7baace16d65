"""The records that a workflow emits: their stored form, their ids and their receipts."""

from typing import Literal

import msgspec
from msgspec import Struct

from keylane.journal import entries as e
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Emit, Outgoing
from keylane.journal.record import Record
from keylane.journal.values import digest
from keylane.messages.commands import Event
from keylane.messages.receipts import KEYLESS, Delivery, Effect

Form = Literal["json", "text", "bytes"]
# A receipt has its record's time, and so much more. So they sort by stage, whatever the clocks say.
_LATER: dict[Delivery, int] = {"waiting": 0, "written": 1, "rejected": 1, "replayed": 2}


class EmittedRecord(Struct, frozen=True, array_like=True, gc=False):
    v: Literal[1]
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    form: Form  # what the value was made from


read_record = msgspec.msgpack.Decoder(EmittedRecord).decode


def operation_id(record: Record, topic: str, content: str, after: int) -> str:
    """That of the inherited emit which this one repeats, or else a new one.

    A new one does not depend on the seed, so it is the same after a restore that has lost that.
    """
    since = max(after, _made_again_at(record))
    for id, call in record.inherited.items():
        asked = call.asked
        same = (asked.digest, asked.name, asked.kind) == (content, topic, e.EMIT)
        if same and call.made_at > since:
            return id
    event, earlier = record.event, record.emits.get((topic, content), 0)
    return digest(f"{event.run_id}/{event.lane}/{event.at}/{topic}/{content}/{earlier}".encode())


def _made_again_at(record: Record) -> int:
    """When the run last repeated an effect that was undone. What it emits from there on is news."""
    if not record.has_undone:
        return 0
    undone = {(it.asked.name, it.asked.digest) for it in record.writes() if it.standing == "undone"}
    again = (step for step in record.steps if (step.asked.name, step.asked.digest) in undone)
    return max((step.made_at for step in again if step.effect == "verified"), default=0)


def as_inherited(heir: Event, calls: list[e.StepState]) -> list[Emit]:
    """The records among these calls, as the receipts of the run that inherits them name them."""
    return [
        Emit(call.asked.operation_id or "", heir.run_id, heir.agent, call.asked.name, call.made_at)
        for call in calls
        if call.asked.kind == e.EMIT
    ]


def receipt(emit: Emit, delivery: Delivery, keyless: bool = False) -> Outgoing:
    """It is never `attempted`: nobody has to find out what became of a record."""
    return ReceiptBuilder(emit.agent, emit.run_id).send(
        Effect,
        emit.at + _LATER[delivery],
        operation_id=emit.id,
        target=emit.topic,
        state="verified" if delivery in ("written", "replayed") else "none",
        evidence=KEYLESS if keyless else delivery,
        delivery=delivery,
    )
