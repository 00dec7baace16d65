"""Why a run that could be executing is not."""

from types import SimpleNamespace
from typing import Any, NamedTuple

from keylane.messages.standing import Hold
from keylane.operations.queries import rows_of
from keylane.store.database import Database


class Room(NamedTuple):
    """What an agent has to run its runs with."""

    workers: int
    paused: bool
    slots: int
    used: int


def read_room(db: Database, agent: str) -> Room:
    return Room(*rows_of(db, "read_room", agent=agent)[0])


def holds_of(row: Any, room: Room) -> list[Hold]:
    """Every cause, for a row of `live`. A run's own timer or decision is none."""
    if row.quarantine or row.state in (None, "waiting"):
        return []
    holds: list[Hold] = []
    if row.state in ("held", "queued"):
        holds.append("key")
    if room.paused and row.started_at is None:
        holds.append("pause")
    if not room.workers:
        holds.append("no_worker")
    if row.state == "ready" and not holds:
        holds.append("slot" if room.used >= room.slots else "claim")
    return holds


def holds_of_lane(lane: Any, room: Room) -> tuple[list[Hold], str | None]:
    """Those of its active run and of its first queued run, and the same in words."""
    holds = holds_of(lane, room)
    if not (lane.active_run_id and lane.waiting):
        return holds, in_words(holds, room)
    behind = holds_of(SimpleNamespace(quarantine=None, state="queued", started_at=None), room)
    holds = list(dict.fromkeys(behind + holds))
    return holds, in_words(holds, room, key="the active run has the key")


def in_words(holds: list[Hold], room: Room, key: str = "an earlier run has its key") -> str | None:
    taken = "only slot is" if room.slots == 1 else f"{room.slots:,} slots are all"
    words = {
        "key": key,
        "pause": "its agent is paused",
        "no_worker": "no worker is alive",
        "slot": f"its agent's {taken} taken",
        "claim": "no worker has taken it up yet",
    }
    return ", and ".join(words[hold] for hold in holds) or None
