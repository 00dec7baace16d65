"""The table `children`, in memory. `store/functions/children/children.sql` has the same rules."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from keylane.engine.child_rows import ANSWERS_AT_ONCE, BY_PARENT, TRIGGERED, Answer, ChildWrite
from keylane.journal.changes import Write, as_text
from keylane.journal.entries import Row
from keylane.messages.commands import Submit

_read_write = msgspec.json.Decoder(ChildWrite).decode
_read_submit = msgspec.json.Decoder(Submit).decode


@dataclass
class ChildRow:
    id: str
    parent: str
    run_id: str
    holder: str | None
    agent: str
    lane: str
    tenant: str | None  # as JSON
    awaited: bool
    shared: bool = False
    answer: int | None = None
    refusal: str | None = None
    cancel: str | None = None


class MemoryChildren:
    refusal: Callable[[ChildRow], str | None]  # why its parent may not await it

    def __init__(self, journal: Callable[[str], list[Row]]) -> None:
        self._journal = journal
        self.rows: dict[str, ChildRow] = {}
        self.awaited_by: dict[str, dict[str, ChildRow]] = defaultdict(dict)  # by parent, then id
        self._held_by: dict[str | None, list[ChildRow]] = defaultdict(list)
        self._ended: set[str] = set()
        self._numbers = itertools.count(1)
        # For whoever plays the scheduler and the workers:
        self.unsent: list[
            tuple[Submit, int, str | None]
        ] = []  # when it is due, and what it retries
        self.to_cancel: list[ChildRow] = []
        self.woken: set[str] = set()
        self.just_ended: list[str] = []

    def run_id(self, id: str) -> str | None:
        return row.run_id if (row := self.rows.get(id)) and row.holder else None

    def answers(self, parent: str, after: int) -> list[Answer]:
        rows = self.awaited_by.get(parent, {}).values()
        found = sorted((row.answer, row.id) for row in rows if row.answer and row.answer > after)
        return [self._answer(self.rows[id], number) for number, id in found[:ANSWERS_AT_ONCE]]

    def _answer(self, row: ChildRow, number: int) -> Answer:
        journal = self._journal(row.holder) if row.holder in self._ended and row.holder else []
        return Answer(row.id, number, row.holder, row.refusal, journal)

    def has_ended(self, run_id: str | None) -> bool:
        return run_id in self._ended

    def write(self, write: Write) -> None:
        given = _read_write(write.data)
        row, submit = self.rows.get(given.id), given.submit
        if given.action == "stop":
            assert row
            self._await(row, row.parent, given.awaited)
            self._cancel(row, given.cancel)
            return
        if given.action == "follow":
            assert row
            row.holder, row.shared = given.holder, row.shared or bool(given.shared)
        elif row and row.holder:
            submit = None
        else:
            names = given.holder or "", given.holder, given.agent or "", given.lane or ""
            row = ChildRow(given.id, write.run_id, *names, given.tenant, given.awaited)
            self.rows[row.id] = row
        row.answer = row.cancel = None
        self._await(row, write.run_id, given.awaited)
        row.refusal = self.refusal(row) if row.awaited else None
        if submit and row.refusal:
            row.holder = given.retries
        elif submit:
            self.unsent.append((_read_submit(submit), given.due or 0, given.retries))
        self._held_by[row.holder].append(row)
        if row.refusal or row.holder in self._ended:
            self._settle(row)
        self._cancel(row, given.cancel)

    def note_approval(self, run_id: str) -> None:
        rows = (row for row in self._held_by.get(run_id, ()) if row.id.startswith(TRIGGERED))
        self.woken.update(row.parent for row in rows if row.awaited)

    def end(self, run_id: str) -> None:
        self._ended.add(run_id)
        self.just_ended.append(run_id)
        for row in self._held_by.pop(run_id, ()):
            if row.holder == run_id and not row.answer:
                self._settle(row)
        for row in self.awaited_by.pop(run_id, {}).values():
            row.awaited = False
            self._cancel(row, as_text({"by": BY_PARENT, "parent": run_id}))

    def _await(self, row: ChildRow, parent: str, awaited: bool) -> None:
        self.awaited_by[row.parent].pop(row.id, None)
        row.parent, row.awaited = parent, awaited
        if awaited:
            self.awaited_by[parent][row.id] = row

    def _settle(self, row: ChildRow) -> None:
        row.answer, row.cancel = next(self._numbers), None
        if row.awaited:
            self.woken.add(row.parent)

    def _cancel(self, row: ChildRow, detail: str | None) -> None:
        if detail and not (row.answer or row.cancel):
            row.cancel = detail
            self.to_cancel.append(row)
