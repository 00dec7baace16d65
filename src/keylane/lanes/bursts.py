"""What becomes of a lane's held run: which events join it, when it starts, and whom it interrupts.

Every time here is a command's. So a backlog falls into the bursts in which it was written.
"""

from keylane.clock import SECOND
from keylane.lanes.rows import Gathered, Held, Lane
from keylane.messages.commands import Burst, Submit
from keylane.messages.dispatch import Interrupt, Release

# A run may refuse, as when it waits for a person. Later events ask again, but not each of a flood.
ASK_AGAIN_AFTER = SECOND

_NO_TERMS = Burst()


def terms_of(command: Submit) -> Burst:
    """The newest event's terms hold for its lane, so a deploy applies to runs that are held."""
    return command.burst or _NO_TERMS


def hold(command: Submit, seq: int, now: int, replaced: Held | None = None) -> Held:
    """A run that replaces another has waited as long as that, and has its claim to a restart."""
    event, collects = command.event, command.on_conflict == "collect"
    held = Held(seq, event, now)
    if replaced and replaced.gathered:
        held.gathered, held.interrupted_at = replaced.gathered, replaced.interrupted_at
        held.quiet_at = replaced.quiet_at
    elif command.burst or collects:
        since = replaced.event.at if replaced else event.at
        held.gathered = Gathered(collects, event.tenant, since, 1, len(command.payload))
    else:
        return held
    _debounce(held, command)
    return held


def collect(held: Held, command: Submit) -> None:
    assert held.gathered
    held.gathered.count += 1
    held.gathered.size += len(command.payload)
    _debounce(held, command)


def _debounce(held: Held, command: Submit) -> None:
    terms = terms_of(command)
    quiet_at = command.event.at + int(terms.debounce * SECOND)
    held.quiet_at = max(held.quiet_at, quiet_at) if terms.debounce else 0  # routers' clocks differ
    held.max_wait = int(terms.max_wait * SECOND)


def takes(lane: Lane, held: Held, command: Submit) -> bool:
    """Whether this event may join the held run, or replace it."""
    gathered, collects = held.gathered, command.on_conflict == "collect"
    if held.event.tenant != command.event.tenant:
        return False
    if gathered is None:
        return not collects
    if gathered.collects != collects:
        return False
    if not collects:
        # One that takes an interrupted run's place must keep it.
        return held.seq == lane.last or (held.interrupted_at is None and not gathered.restarts)
    count, size = gathered.count + 1, gathered.size + len(command.payload)
    if held.interrupted_at is not None and lane.active:
        count, size = count + lane.active.count, size + lane.active.size
    # An event must not overtake a run that is queued behind the held one.
    return held.seq == lane.last and _fits(count, size, terms_of(command))


def ends_debounce(held: Held, command: Submit) -> bool:
    """Whether the event shows that a deploy has brought a rule under which nothing waits."""
    event = command.event
    is_routed = event.retry_of is None and event.collected is None and event.decided is None
    return bool(held.quiet_at) and is_routed and command.on_conflict in ("queue", "drop")


def _fits(count: int, size: int, terms: Burst) -> bool:
    return count <= terms.max_events and not 0 < terms.max_bytes < size


def is_full(held: Held, terms: Burst) -> bool:
    gathered = held.gathered
    return bool(gathered and gathered.collects and gathered.count >= terms.max_events)


def seal(lane: Lane) -> Release | None:
    """The held run takes no more events. Unless it may be a restart, it is now like any other."""
    held, lane.held = lane.held, None
    assert held
    if held.seq == lane.seq:
        return _start(lane, held)
    if held.interrupted_at is not None:
        lane.sealed = held
        return None
    return Release(run_id=held.event.run_id)


def due(lane: Lane) -> int | None:
    """When the lane's first run is to start, if it is held."""
    held = lane.held
    if held is None or held.seq != lane.seq:
        return None
    return debounced_until(held)


def debounced_until(held: Held) -> int:
    """Zero if it has no debounce."""
    return min(held.quiet_at, held.gathered.since + held.max_wait) if held.gathered else 0


def start_if_due(lane: Lane, at: int) -> Release | None:
    held, start_at = lane.held, due(lane)
    if held is None or start_at is None or at < start_at:
        return None
    release = seal(lane)
    if at < held.quiet_at:  # it starts for `max_wait`, which the stream's next event must not undo
        lane.active = None
    return release


def _start(lane: Lane, held: Held) -> Release:
    lane.active = gathered = held.gathered
    if gathered and gathered.restarts:
        return Release(run_id=lane.run_id, restarts=gathered.restarts)
    return Release(run_id=lane.run_id)


def may_restart(active: Gathered, waiting: Gathered, terms: Burst, overdue: int) -> bool:
    """Events that are as old as `overdue` have waited for `max_wait`."""
    if (active.collects, active.tenant) != (waiting.collects, waiting.tenant):
        return False
    # However slow a run is, it can be restarted once.
    if active.restarts and active.since <= overdue:
        return False
    count, size = active.count + waiting.count, active.size + waiting.size
    return not active.collects or _fits(count, size, terms)


def interrupt(lane: Lane, command: Submit, now: int) -> Interrupt | None:
    """Ask the active run to make way for the held one, which this event has opened or joined."""
    terms, at, active, held = terms_of(command), command.event.at, lane.active, lane.held
    if not (terms.restart and active and held and held.gathered and held.seq == lane.after):
        return None
    if not may_restart(active, held.gathered, terms, at - held.max_wait):
        return None
    if held.interrupted_at is not None and at < held.interrupted_at + ASK_AGAIN_AFTER:
        return None
    held.interrupted_at = at
    return Interrupt(run_id=lane.run_id, by=held.event.run_id, at=now)


def hand_over(lane: Lane, restarted: tuple[str, Gathered] | None, at: int) -> Release | None:
    """The lane has a new first run. `restarted` is the run before it, if an interrupt ended it."""
    held = lane.sealed or lane.held
    if held is None or held.seq != lane.seq:
        return None
    if restarted and held.interrupted_at is not None and (gathered := held.gathered):
        gathered.restarts, carried = restarted
        gathered.since = min(gathered.since, carried.since)
        if gathered.collects:
            gathered.count += carried.count
            gathered.size += carried.size
    held.interrupted_at = None
    if lane.sealed:
        lane.sealed = None
        return _start(lane, held)
    return start_if_due(lane, at)
