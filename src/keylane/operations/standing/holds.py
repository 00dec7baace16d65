"""Why a run that could be executing is not."""

from datetime import datetime
from typing import Any, NamedTuple

from keylane.clock import to_datetime
from keylane.journal.record import Record
from keylane.messages.receipts import CHILD_OWNER
from keylane.messages.standing import Hold
from keylane.operations.queries import from_text, moment, rows_of
from keylane.operations.runs import StoredRun, find
from keylane.store.database import Database

# For each reason that `start_hold` gives: the hold, and its words.
START_LIMITS: dict[str, tuple[Hold, str]] = {
    "agent_rate": ("rate_limit", "its agent has reached its rate limit of {}"),
    "tenant_rate": ("tenant_rate_limit", "its tenant has reached its rate limit of {}"),
    "tenant_cap": ("tenant_cap", "its tenant has reached its cap of {} executing"),
}


class Room(NamedTuple):
    """What an agent has to run its runs with."""

    workers: int
    paused: bool
    slots: int
    used: int


class Cause(NamedTuple):
    hold: Hold
    words: str
    until: datetime | None = None


class Waiting(NamedTuple):
    """Every cause that holds a run back. Its own timer or decision is none."""

    causes: tuple[Cause, ...] = ()

    @property
    def holds(self) -> list[Hold]:
        return [cause.hold for cause in self.causes]

    @property
    def words(self) -> str | None:
        return ", and ".join(cause.words for cause in self.causes) or None

    @property
    def until(self) -> datetime | None:
        """It will not start before then."""
        return max((cause.until for cause in self.causes if cause.until), default=None)


_PAUSE = Cause("pause", "its agent is paused")
_OF_A_CHILD = f"its {CHILD_OWNER}"  # how health begins such a reason
_ON_ITS_WAY = Cause("scheduler", "the scheduler has not admitted it yet")
_NO_WORKER = Cause("no_worker", "no worker is alive")


def read_room(db: Database, agent: str) -> Room:
    return Room(*rows_of(db, "read_room", agent=agent)[0])


def waiting_of(db: Database, run: StoredRun, room: Room) -> Waiting:
    agent, row = run.record.event.agent, run.row
    if not run.admitted:
        delay = Cause("delay", "its parent has delayed it", moment(row.due))
        return Waiting((delay if row.due else _ON_ITS_WAY,))
    if row.state == "waiting":
        own = _for_call(row, run.record, room)
    else:
        own = _to_execute(db, agent, run.run_id, row, room, first=not row.behind)
    return Waiting((*own.causes, *_for_children(db, agent, run.run_id, row)))


def waiting_of_lane(db: Database, lane: Any, room: Room) -> Waiting:
    """That of its active run and of its first queued run."""
    if lane.state != "waiting":
        own = _to_execute(db, lane.agent_name, lane.run_id, lane, room, first=True)
    else:
        own = _for_call(lane, find(db, lane.run_id).record, room) if lane.in_line else Waiting()
    own = Waiting((*own.causes, *_for_children(db, lane.agent_name, lane.run_id, lane)))
    if not (lane.active_run_id and lane.waiting):
        return own
    behind = [Cause("key", "the active run has the key"), *_of_agent(room, fresh=True)]
    return Waiting(tuple(dict.fromkeys([*behind, *own.causes])))


def _for_call(row: Any, record: Record, room: Room) -> Waiting:
    limits = () if row.quarantine else [wait.limit for wait in record.open_waits() if wait.limit]
    words = f"a call waits for {' and for '.join(dict.fromkeys(limits))}"
    pause = [_PAUSE] * (room.paused and record.pausable)
    return Waiting((*pause, Cause("call_limit", words)) if limits else ())


def _for_children(db: Database, agent: str, run_id: str, row: Any) -> list[Cause]:
    if row.quarantine or row.state not in ("waiting", "running"):
        return []
    [found] = rows_of(db, "read_awaited", parent=run_id, agent=agent)
    if not found.children:
        return []
    if found.stuck and (reason := from_text(found.stuck)["reason"]).startswith(_OF_A_CHILD):
        return [Cause("child", reason)]
    others = f" and {found.children - 1:,} more" if found.children > 1 else ""
    return [Cause("child", f"it awaits its {CHILD_OWNER}{found.first}{others}")]


def _to_execute(
    db: Database, agent: str, run_id: str, row: Any, room: Room, first: bool
) -> Waiting:
    """`row` is the run's in `live`, and `first` says that no earlier run of its lane is there."""
    if row.quarantine or row.state is None:
        return Waiting()
    fresh, causes = row.started_at is None, []
    if row.state in ("held", "queued"):
        causes += _in_lane(db, run_id, row.state == "held", first)
    causes += _of_agent(room, fresh)
    if row.state == "ready" and row.turn:
        [found] = rows_of(db, "read_start_hold", agent=agent, turn=row.turn, fresh=fresh)
        if found.reason:
            hold, words = START_LIMITS[found.reason]
            causes.append(Cause(hold, words.format(found.limit), moment(found.until)))
    if row.state == "ready" and not causes:
        causes.append(_for_slot(room))
    return Waiting(tuple(causes))


def _in_lane(db: Database, run_id: str, held: bool, first: bool) -> list[Cause]:
    key = Cause("key", "an earlier run has its key")
    quiet = rows_of(db, "read_quiet_times", ids=[run_id]) if held else None
    if not quiet:
        return [key]
    if quiet[0].ahead:
        debounce = Cause("debounce", "its key is not quiet yet", to_datetime(quiet[0].quiet_at))
        return [debounce] if first else [key, debounce]
    return [Cause("scheduler", "the scheduler has not let it start yet") if first else key]


def _of_agent(room: Room, fresh: bool) -> list[Cause]:
    return [_PAUSE] * (room.paused and fresh) + [_NO_WORKER] * (not room.workers)


def _for_slot(room: Room) -> Cause:
    if room.used < room.slots:
        return Cause("claim", "no worker has taken it up yet")
    taken = "only slot is" if room.slots == 1 else f"{room.slots:,} slots are all"
    return Cause("slot", f"its agent's {taken} taken")
