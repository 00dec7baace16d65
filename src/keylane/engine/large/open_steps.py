"""An execution's open steps, sorted by what they need, so that nothing has to look at them all."""

from collections.abc import Iterable
from heapq import heappop, heappush

from keylane.engine.step import Step


class OpenSteps(dict[int, Step]):
    """By number. Change it only with `add`, `remove` and `forget`."""

    def __init__(self) -> None:
        self.busy: dict[int, Step] = {}
        self.lingering: dict[int, Step] = {}
        self._listening: dict[int, Step] = {}  # parked, and any notification may be for them
        # Heaps of a time and a step. An entry is out of date unless that step is parked until then.
        self._timers: list[tuple[int, int]] = []
        self._counted: list[tuple[int, int]] = []  # negated: the latest comes first

    def add(self, step: Step) -> None:
        number = step.state.asked.step
        self[number] = self.busy[number] = step

    def remove(self, number: int) -> None:
        del self[number]
        self._unsort(number)

    def forget(self) -> None:
        for each in (self, self.busy, self.lingering, self._listening):
            each.clear()

    def _unsort(self, number: int) -> None:
        if not (self.busy.pop(number, None) or self._listening.pop(number, None)):
            self.lingering.pop(number, None)

    def sort(self, step: Step) -> None:
        """Its mode has been set."""
        if self.get(number := step.state.asked.step) is not step:
            return
        self._unsort(number)
        if step.mode != "parked":
            (self.busy if step.mode == "busy" else self.lingering)[number] = step
            return
        if not step.quiet:
            self._listening[number] = step
        if step.until:
            heappush(self._timers, (step.until, number))
            if step.counted:
                heappush(self._counted, (-step.until, number))

    def attentive(self) -> Iterable[Step]:
        """Those that a notification wakes, whatever it is about."""
        steps = self.busy | self.lingering | self._listening
        return [steps[number] for number in sorted(steps)]

    def _parked(self, number: int, until: int) -> Step | None:
        step = self.get(number)
        return step if step and step.mode == "parked" and step.until == until else None

    def next_due(self) -> int | None:
        while self._timers and not self._parked(self._timers[0][1], self._timers[0][0]):
            heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def counted_until(self) -> int | None:
        """The end of the latest wait that counts toward the run's timeout."""
        while self._counted:
            until, number = self._counted[0]
            if (step := self._parked(number, -until)) and step.counted:
                return -until
            heappop(self._counted)
        return None

    def due_before(self, moment: int) -> list[Step]:
        """The parked steps whose time comes before that, the earliest first."""
        found = {}
        while (until := self.next_due()) and until < moment:
            found[heappop(self._timers)[1]] = until
        for number, until in found.items():
            heappush(self._timers, (until, number))
        return [self[number] for number in found]
