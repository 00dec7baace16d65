"""The turn so far of a run that has started another in the same session."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import structs

from keylane.journal import entries as e
from keylane.journal import redactions
from keylane.journal.conversation.drafts import Load, TurnReader, is_opening
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.conversation.restarts import question_in
from keylane.journal.record import Record
from keylane.journal.sessions import Head
from keylane.messages.conversations import Message

HANDED_OVER = "[Another agent has been asked to carry on from here. What it was asked follows.]"
UNDER_WAY = "This call is under way."


class OpenTurn(NamedTuple):
    """Of the last session that a run had opened by some time."""

    record: Record
    head: Head
    steps: list[e.StepState]  # those asked for between the opening and that time

    @property
    def author(self) -> str:
        return (self.head.slot or "").rpartition("/")[0]

    @property
    def is_stored(self) -> bool:
        """Whether the session has it, or will have for whoever opens that next."""
        later = self.record.steps[self.steps[0].asked.step :] if self.steps else []
        saved = any(each.asked.kind == "session" and each.finished for each in later)
        return saved or self.record.ended is not None

    @property
    def _guardrails(self) -> list[e.StepState]:
        return [step for step in self.record.steps if step.asked.kind == redactions.KIND]

    @property
    def values(self) -> Iterator[e.Stored]:
        """Those that `messages` may load."""
        for step in (*self._guardrails, *self.steps):
            yield from (step.result, step.finished.result) if step.finished else (step.result,)

    def messages(self, hooked: bool, guarded: bool, load: Load) -> list[Message]:
        """`hooked` and `guarded` are as in a `Draft`."""
        if not (question := next(filter(None, (question_in(it, load) for it in self.steps)), None)):
            return []
        headers = HiddenHeaders(self.record.payload)
        reader = TurnReader(hooked, guarded, self._guardrails, headers, {}, load)
        going_on = {step.asked.call for step in self.steps if not step.finished} - {None}
        return [
            structs.replace(each, text=UNDER_WAY) if each.call_id in going_on else each
            for each in reader.read(question, self.steps, HANDED_OVER)
        ]


def open_turn(record: Record, until: int) -> OpenTurn | None:
    steps = [step for step in record.steps if step.asked.at <= until]
    opening = next(filter(is_opening, reversed(steps)), None)
    if opening and opening.finished:
        with suppress(msgspec.ValidationError):  # its key was missing
            head = msgspec.json.decode(opening.finished.result.json, type=Head)
            return OpenTurn(record, head, steps[opening.asked.step + 1 :])
    return None
