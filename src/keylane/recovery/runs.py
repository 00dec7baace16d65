"""PostgreSQL's runs, read and changed in batches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field

from keylane.errors import Conflict
from keylane.journal import entries as e
from keylane.journal.changes import Change
from keylane.journal.record import Record, SalvagedRecord
from keylane.messages.commands import Command
from keylane.messages.dispatch import Admit, Append, Dispatch
from keylane.operations import restarts, strays
from keylane.operations.queries import rows_of
from keylane.operations.runs import journal_rows
from keylane.recovery import approvals
from keylane.recovery.children import note_children
from keylane.store.arguments import admit_arguments, change_arguments
from keylane.store.database import Database
from keylane.store.outbox import outgoing_in
from keylane.store.sql import SQL

T = TypeVar("T")
_BATCH = 100  # an event may have many megabytes

_decode_admit = msgspec.json.Decoder(Admit).decode
_decode_command = msgspec.json.Decoder(Command).decode


class _Origin(Struct):
    timestamp: int | None = None


class _Payload(Struct):
    kafka: _Origin = field(default_factory=_Origin, name="_kafka")


_decode_payload = msgspec.json.Decoder(_Payload).decode


def timestamp_of(payload: Raw) -> int | None:
    """That of the record which carried the event."""
    return _decode_payload(payload).kafka.timestamp


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, _BATCH)):
        yield batch


class Runs:
    """A record that this version cannot read is left as it is, for a worker to quarantine."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.restarted: dict[str, str] = {}  # the `holders` of the handovers that it has stored
        self._retries: list[tuple[str, str]] = []
        self.linked = approvals.Linked(db)

    def ids(self, query: str, **arguments: object) -> set[str]:
        return {row[0] for row in rows_of(self._db, query, **arguments)}

    def known(self, ids: Iterable[str]) -> set[str]:
        return {id for batch in batches(ids) for id in self.ids("known_runs", ids=batch)}

    def admissions(self, since: int) -> Iterator[Admit]:
        with self._db.cursor("admissions") as cursor:
            for (body,) in cursor.execute(SQL["admissions_since"], {"since": since}):
                with suppress(msgspec.DecodeError):
                    yield _decode_admit(body)

    def journals(self, ids: Iterable[str]) -> Iterator[tuple[str, list[e.Row]]]:
        for batch in batches(sorted(ids)):
            for run_id, bodies in rows_of(self._db, "read_journals", ids=batch):
                with suppress(Conflict):
                    yield run_id, journal_rows(run_id, bodies)

    def records(self, ids: Iterable[str]) -> Iterator[tuple[str, Record]]:
        return ((run_id, SalvagedRecord(rows)) for run_id, rows in self.journals(ids))

    def missing_appends(self, collected: Mapping[str, str]) -> dict[str, Append]:
        """For the runs that have yet to get these held runs' events. By the held run's id."""
        collectors = dict(self.records(set(collected.values())))
        has = {sent.event.run_id for each in collectors.values() for sent in each.own_events}
        return {
            id: Append(
                run_id=collected[id],
                event=it.event,
                payload=it.admission.payload,
                at=it.admission.at,
            )
            for id, it in self.records(collected.keys() - has)
            if collected[id] in collectors
        }

    def decisions(self) -> dict[str, e.Decision]:
        """On unknown effects and on approvals that outlive their runs: a journal may lack them."""
        rows = rows_of(self._db, "decided_effects")
        return {token: msgspec.json.decode(decision, type=e.Decision) for token, decision in rows}

    def admit(self, decisions: Iterable[Dispatch]) -> None:
        for batch in batches(decisions):
            for part in restarts.stretches(batch):
                bodies = [(decision, msgspec.json.encode(decision)) for decision in batch[part]]
                handover = restarts.hand_over(self._db, batch[part])
                self._db.execute(SQL["admit"], ("[]", *admit_arguments(bodies, handover.rows)))
                self.restarted |= handover.holders
                strays.pass_on_late(self._db, strays.collected_in(batch[part]))
            admitted = [each.event for each in batch if isinstance(each, Admit)]
            note_children(self._db, admitted)
            for event in admitted:
                if event.retry_of:
                    self._retries.append((event.retry_of, event.run_id))
                if event.decided:
                    self.linked.note(event.run_id, event.context())

    def link_retries(self) -> None:
        """Of the runs that it has admitted. Those that they retry must have their ends by now."""
        for run_id, retry in self._retries:
            rows_of(self._db, "link_recovered", run_id=run_id, retry=retry)

    def apply(self, changes: Iterable[Change]) -> None:
        for batch in batches(changes):
            self._db.execute(SQL["apply_changes"], change_arguments(batch))

    def take_commands(self) -> list[Command]:
        """Those that the outbox has yet to send. Its receipts stay."""
        commands, receipts = [], []
        for _, body in sorted(self._db.execute(SQL["empty_outbox"], binary=True)):
            records = outgoing_in(body)
            commands += [_decode_command(value) for to, _, value in records if to == "commands"]
            receipts.append(Change("", outgoing=[each for each in records if each[0] == "health"]))
        self.apply(receipts)
        return commands
