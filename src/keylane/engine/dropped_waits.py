"""A decision that was accepted is never dropped, even if the code drops its wait at that moment.

When an outcome, such as the timer of a `wait_for`, makes the code drop an open wait, the code is
held there until the wait's row is withdrawn. If a decision got there first, the code is run again
and handed the decision ahead of that outcome. A signal that lost to another decision is kept for
the next wait of its name.
"""

import asyncio
from collections import defaultdict, deque
from typing import Any

from keylane.journal import entries as e
from keylane.journal.record import Record

KINDS = ("approval", "signal")


class DroppedWaits:
    def __init__(self, record: Record, dropped_steps: list[int]) -> None:
        """`dropped_steps` grows by each step that the code stops awaiting."""
        self._record = record
        self._dropped_steps, self._seen = dropped_steps, 0
        self._dropped: set[int] = set()  # of the open ones
        self.open: dict[int, asyncio.Future[Any]] = {}  # by step, until it is handed its outcome
        self.withdrawing: set[int] = set()  # the code is held until these steps have finished
        self._unread: dict[str, deque[e.Stored]] = defaultdict(deque)
        self._took: set[int] = set()

    def take_unread(self, step: e.StepState) -> e.Stored | None:
        if step.asked.kind != "signal" or not (unread := self._unread[step.asked.name]):
            return None
        self._took.add(step.asked.step)
        return unread.popleft()

    def handed(self, step: e.StepState) -> None:
        self.open.pop(step.asked.step, None)
        if not step.wait and self._was_decided(step) and step.asked.step not in self._took:
            self.take_unread(step)  # as it did before this replay

    def look(self, code_ended: bool, place: int, keep: int) -> int | None:
        """After the outcome at `place`, when `keep` steps had been asked for before it.

        Returns the step whose decision must come ahead of that outcome, if there is one.
        """
        record, steps = self._record, self._record.steps
        dropped = list(self.open) if code_ended else self._cancelled()
        ending = place < 0 or record.cancelling or record.timed_out
        opened = (number for number in dropped if steps[number].wait)
        self.withdrawing = {each for each in opened if not (ending or steps[each].finished)}
        for number in () if self.withdrawing else dropped:
            del self.open[number]
            step = steps[number]
            if place < 0 or not (step.finished and self._was_decided(step)):
                continue
            lost_to_another = self._was_decided(steps[record.outcomes[place].step])
            begun = any(each.wait or each.attempts or each.finished for each in steps[keep:])
            if step.asked.kind == "signal" and (lost_to_another or begun):
                self._unread[step.asked.name].append(step.finished.result)
            elif not (begun or ending):
                return number
        return None

    def _cancelled(self) -> list[int]:
        numbers = (*self._dropped, *self._dropped_steps[self._seen :])
        self._seen = len(self._dropped_steps)
        self._dropped = {n for n in numbers if n in self.open and self.open[n].cancelled()}
        return sorted(self._dropped)

    def _was_decided(self, step: e.StepState) -> bool:
        if step.asked.kind not in KINDS:
            return False
        if not step.wait:  # it took an unread signal
            return bool(step.finished and not step.finished.failure)
        decision = self._record.waits[step.wait].decision
        return bool(decision and decision.outcome in e.ACCEPTED)
