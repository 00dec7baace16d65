"""The checker's rules for the order of starts, on the agents that have one slot.

With one slot, the order of first calls is the order of starts. A run with a key of its own is ready
once the operator has seen it listed. Every allowance has one start for the run that had the slot
by then, and had not yet called. No fault excuses anything, but a restore begins the count anew.
"""

from collections import Counter
from typing import NamedTuple

from chaos.agents import FLOW
from chaos.records import SECOND, Event

AGEING = 10 * SECOND  # after which every tenth start goes to the run that has been ready longest
EVERY = 10
CLAIMED = 1
TURNS = 2  # of another tenant: in the rest of this round, and in the next


class Start(NamedTuple):
    at: int
    name: tuple
    event: Event
    ready_after: int
    listed: int | None


def check(history):
    for start, since, passing in _waits(history):
        event = start.event
        allowed = CLAIMED + -(-len(passing) // EVERY)
        lower = [s for s in passing if s.event.tenant == event.tenant and _is_lower(s, start)]
        if len(lower) > allowed:
            yield "priority_ignored", f"{start.name} was passed by {len(lower)} lower runs"
        turns = Counter()
        for other in passing:
            if other.event.tenant == event.tenant:
                turns.clear()
                continue
            turns[other.event.tenant] += 1
            if turns[other.event.tenant] > TURNS + CLAIMED + -(-turns.total() // EVERY):
                yield "turn_missed", f"{start.name} waited while {other.event.tenant} went on"
                break
        younger = 0
        for other in _once_aged(passing):
            younger = younger + 1 if other.ready_after > since else 0
            if younger > EVERY + CLAIMED:
                yield "starved", f"{start.name} was still passed by {other.name}"
                break


def exercised(history):
    """The runs that went ahead of several earlier ones, and those that only their age let go."""
    counts = {"turns": 0, "priority": 0, "ageing": 0}
    for starts in _starts(history):
        for place, start in enumerate(starts):
            event = start.event
            passed = [later for later in starts[place + 1 :] if later.event.sent < event.sent]
            own = [later for later in passed if later.event.tenant == event.tenant]
            counts["turns"] += len(passed) - len(own) > TURNS + CLAIMED + 1
            counts["priority"] += sum(_is_lower(s, start) and not s.event.n for s in own) > 2
            waiting = (later for later in starts[place + 1 :] if later.event.sent < start.at)
            outranked = sum(_is_lower(start, later) for later in waiting) > 2
            counts["ageing"] += outranked and not event.n and start.at - event.sent > AGEING
    return counts


def _is_lower(start, than):
    return start.event.priority < than.event.priority


def _once_aged(passing):
    """The starts that came once the run had certainly been passed over for long enough."""
    return [s for s in passing[CLAIMED + 1 :] if s.at > passing[CLAIMED].at + AGEING]


def _starts(history):
    for agent in (name for name, agent in FLOW.items() if agent.ranked):
        yield sorted(
            Start(at, name, event, history.ready_after(name), history.records.listed.get(r.run_id))
            for name, event, r in history.runs
            if event.agent == agent and (at := history.first_call(name))
        )


def _waits(history):
    """Each run that was seen to be ready: since when, and the starts that came before its own."""
    for starts in _starts(history):
        for place, start in enumerate(starts):
            if start.listed and not start.event.n:
                since = max([start.listed, *(t for t in history.records.restores if t < start.at)])
                yield start, since, [other for other in starts[:place] if other.at > since]
