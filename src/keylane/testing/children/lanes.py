"""The lanes that children enter. The scheduler's own rules decide what becomes of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import UNSET, Raw

from keylane.lanes import rules
from keylane.lanes.rows import lane_of
from keylane.messages.commands import Finish, Submit, Tick
from keylane.messages.dispatch import Admit, Dispatch, Release


class LaneRows(dict[str, rules.Row]):
    """The scheduler's table. It remembers event ids for ever."""

    def __init__(self) -> None:
        self.timers: dict[str, int] = {}  # by lane

    def put(self, key: str, row: rules.Row, due: int | None = None) -> None:
        self[key] = row
        self.timers.pop(key, None)
        if due and key == lane_of(key):
            self.timers[key] = due

    def delete(self, key: str) -> None:
        self.pop(key, None)
        self.timers.pop(key, None)


class Lanes:
    def __init__(self) -> None:
        self._rows = LaneRows()
        self._places: dict[str, tuple[str, int]] = {}  # each open run's lane and seq
        self._queues: dict[str, dict[str, None]] = defaultdict(dict)
        self._held: set[str] = set()

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._places

    def has_key(self, run_id: str) -> bool:
        return self.holder(self._places[run_id][0]) == run_id and run_id not in self._held

    def runs_in(self, lane: str) -> Iterable[str]:
        return self._queues.get(lane, ())

    def holder(self, lane: str) -> str | None:
        return next(iter(self._queues.get(lane, ())), None)

    @property
    def timers(self) -> list[int]:
        return [*self._rows.timers.values()]

    def submit(self, command: Submit, now: int) -> list[Dispatch]:
        admission = rules.submit(self._rows, command, now)
        assert isinstance(admission, rules.Admission)
        return [self._noted(each) for each in admission.records()]

    def finish(self, run_id: str, restarted: bool, now: int) -> Release | None:
        lane, seq = self._places.pop(run_id)
        del self._queues[lane][run_id]
        command = Finish(
            lane=lane, seq=seq, run_id=run_id, result=Raw(b"null"), restarted=restarted or UNSET
        )
        handoff = rules.finish(self._rows, command, now)
        if handoff and handoff.release:
            self._noted(handoff.release)
        return handoff.release if handoff else None

    def tick(self, now: int) -> Iterator[Release]:
        for lane in [lane for lane, due in self._rows.timers.items() if due <= now]:
            if release := rules.tick(self._rows, Tick(lane=lane, at=now)):
                self._noted(release)
                yield release

    def _noted(self, decision: Dispatch) -> Dispatch:
        if isinstance(decision, Admit):
            event = decision.event
            self._places[event.run_id] = event.lane, decision.seq
            self._queues[event.lane][event.run_id] = None
            if decision.state == "held":
                self._held.add(event.run_id)
        elif isinstance(decision, Release):
            self._held.discard(decision.run_id)
        return decision
