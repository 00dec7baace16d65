"""The lane rules: what a command does to a lane. No I/O and no clock.

    lane    mode      the new run                       an earlier run
    empty   any       ready, or held for its debounce
    busy    queue     queued
    busy    drop      held, and dismissed at once
    busy    coalesce  held, and released at its turn    the held one is dismissed
    busy    collect   held, and released at its turn;
                      or dismissed at once, and         the held one gets its event

`now` only stamps what is decided. The times that decide are in the commands.
"""

from typing import Any, Literal, assert_never, cast

from msgspec import UNSET, Struct

from keylane.lanes import bursts, order
from keylane.lanes.event_ids import first_run, remembered_until
from keylane.lanes.rows import Held, Lane, LaneTable, Queued, lane_of, queued_key
from keylane.lanes.rows import Row as Row
from keylane.messages.commands import Event, Finish, Submit, Tick
from keylane.messages.dispatch import (
    Admit,
    Append,
    Dismiss,
    Dispatch,
    Duplicate,
    Interrupt,
    Release,
)

Outcome = Literal["dropped", "superseded", "collected"]


class Dismissal(Struct, frozen=True):
    event: Event
    outcome: Outcome
    dismiss: Dismiss


class Admission(Struct, gc=False):
    admit: Admit
    behind: str | None = None  # the lane's first run
    append: Append | None = None
    dismissal: Dismissal | None = None
    then: tuple[Release | Interrupt, ...] = ()

    def records(self) -> list[Dispatch]:
        """In their order on `dispatch`."""
        dismiss = self.dismissal.dismiss if self.dismissal else None
        return [each for each in (self.admit, self.append, dismiss, *self.then) if each]


class Handoff(Struct, frozen=True, gc=False):
    release: Release | None = None


_PLAIN_HANDOFF = Handoff()


def submit(rows: LaneTable, command: Submit, now: int) -> Admission | Duplicate:
    event = command.event
    if command.event_id is not None and (first := first_run(rows, command, now)):
        return Duplicate(run_id=event.run_id, of=first)

    mode = "queue" if command.burst and event.key is None else command.on_conflict
    lane = cast("Lane | None", rows.get(event.lane))
    if lane is None:
        lane = Lane(1, seq=0, run_id=event.run_id, after=1, last=0, next_seq=1)
        if mode == "coalesce" or mode == "collect":
            return _open(rows, lane, command, now)
        rows.put(event.lane, lane)
        return Admission(_admit(command, 0, "ready", now))

    overdue = bursts.start_if_due(lane, event.at) if lane.held else None
    if lane.held and bursts.ends_debounce(lane.held, command):
        overdue = bursts.seal(lane)
    match mode:
        case "queue":
            admission = Admission(_admit(command, lane.next_seq, "queued", now))
            order.append(rows, event.lane, lane, event.run_id)
        case "drop":
            admission = Admission(_admit(command, lane.next_seq, "held", now))
            context = {"dropped_by_concurrency_rule": True}
            admission.dismissal = _dismissal(event, "dropped", now + 1, **context)
            order.skip_seq(rows, event.lane, lane)
        case "coalesce" | "collect":
            admission = _gather(rows, lane, command, now)
        case _:
            assert_never(mode)
    if overdue:
        admission.then = overdue, *admission.then
    if lane.run_id != event.run_id:
        admission.behind = lane.run_id
    store(rows, event.lane, lane)
    return admission


def _open(rows: LaneTable, lane: Lane, command: Submit, now: int) -> Admission:
    held = bursts.hold(command, 0, now)
    if held.quiet_at and not bursts.is_full(held, bursts.terms_of(command)):
        lane.held = held
    else:
        lane.active = held.gathered
    store(rows, command.event.lane, lane)
    return Admission(_admit(command, 0, "held" if lane.held else "ready", now, lane.held))


def _gather(rows: LaneTable, lane: Lane, command: Submit, now: int) -> Admission:
    event, seq = command.event, lane.next_seq
    then: list[Release | Interrupt | None] = []
    if lane.held and not bursts.takes(lane, lane.held, command):
        then.append(bursts.seal(lane))
    held = lane.held
    if held and command.on_conflict == "collect":
        bursts.collect(held, command)
        into, admission = held.event.run_id, Admission(_admit(command, seq, "held", now))
        admission.append = Append(
            run_id=into,
            event=event,
            payload=command.payload,
            at=now,
            quiet_at=bursts.debounced_until(held) or UNSET,
        )
        admission.dismissal = _dismissal(event, "collected", now + 1, collected_into=into)
        order.skip_seq(rows, event.lane, lane)
    else:
        replaced, held = held, bursts.hold(command, seq, now, held)
        lane.held, admission = held, Admission(_admit(command, seq, "held", now, held))
        order.append(rows, event.lane, lane, event.run_id)
        if replaced:
            admission.dismissal = _replace(rows, lane, replaced, event, now)
    if held.gathered:
        then.append(bursts.interrupt(lane, command, now))
        full = bursts.is_full(held, bursts.terms_of(command))
        then.append(bursts.seal(lane) if full else bursts.start_if_due(lane, event.at))
    admission.then = tuple(filter(None, then))
    return admission


def _replace(rows: LaneTable, lane: Lane, old: Held, event: Event, now: int) -> Dismissal:
    if old.seq == lane.seq:
        order.advance(rows, event.lane, lane)
    else:
        order.unlink(rows, event.lane, lane, old.seq)
    return _dismissal(
        old.event,
        "superseded",
        max(now, old.at + 1),  # a run's receipts have rising times, whatever this clock says
        superseded_by_concurrency_rule=True,
        superseded_by=event.run_id,
    )


def _admit(
    command: Submit,
    seq: int,
    state: Literal["ready", "queued", "held"],
    now: int,
    held: Held | None = None,
) -> Admit:
    event_id = command.event_id
    return Admit(
        v=2 if command.event.decided else 1,
        event=command.event,
        payload=command.payload,
        seq=seq,
        state=state,
        at=now,
        seen=UNSET if event_id is None else (event_id, remembered_until(command)),
        collects=command.on_conflict == "collect" or UNSET,
        burst=command.burst,
        quiet_at=(held and bursts.debounced_until(held)) or UNSET,
    )


def _dismissal(event: Event, outcome: Outcome, at: int, **context: Any) -> Dismissal:
    return Dismissal(event, outcome, Dismiss(run_id=event.run_id, at=at, context=context))


def finish(rows: LaneTable, command: Finish, at: int = 0) -> Handoff | None:
    """None if the run is not open: it has finished before, or was dismissed.

    `at` is when the command was written. A debounce that had ended by then needs no `Tick`.
    """
    name, seq = command.lane, command.seq
    lane = cast("Lane | None", rows.get(name))
    if lane is None:
        return None
    first = lane if seq == lane.seq else None
    run = first or cast("Queued | None", rows.get(queued_key(name, seq)))
    if run is None or run.run_id != command.run_id:
        return None
    if first and lane.last == seq:
        rows.delete(name)
        return _PLAIN_HANDOFF

    if lane.held and lane.held.seq == seq:
        lane.held = None
    if lane.sealed and lane.sealed.seq == seq:
        lane.sealed = None
    release = None
    if first:
        restarted = (lane.run_id, lane.active) if command.restarted and lane.active else None
        order.advance(rows, name, lane)
        release = bursts.hand_over(lane, restarted, at)
    else:
        order.unlink(rows, name, lane, seq)
    store(rows, name, lane)
    return Handoff(release) if release else _PLAIN_HANDOFF


def wake(rows: LaneTable, key: str, now: int) -> Tick | None:
    """A row is due. An event id is forgotten. A lane's timer decides nothing until it is read."""
    if key != lane_of(key):
        rows.delete(key)
        return None
    rows.put(key, cast("Lane", rows.get(key)))
    return Tick(lane=key, at=now)


def tick(rows: LaneTable, command: Tick) -> Release | None:
    """Events that came before it may have put the start off. The timer is then set again."""
    lane = cast("Lane | None", rows.get(command.lane))
    if lane is None:
        return None
    release = bursts.start_if_due(lane, command.at)
    store(rows, command.lane, lane)
    return release


def store(rows: LaneTable, name: str, lane: Lane) -> None:
    held = lane.held
    lane.v = 2 if lane.active or lane.sealed or (held and held.gathered) else 1
    rows.put(name, lane, bursts.due(lane) if held else None)
