"""A model of the lane rules, which keeps each lane as a plain list and each run's events whole."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec
from msgspec import UNSET

from keylane.clock import SECOND
from keylane.lanes import rules
from keylane.messages.commands import Burst, Event, Finish, Submit
from keylane.messages.dispatch import Duplicate, Interrupt, Release

DEDUPE_FOR = 10


class Rows:
    """As in a changelog, only what was `put` survives a restore."""

    def __init__(self):
        self.live, self.stored, self.due, self.touched = {}, {}, {}, 0

    def get(self, key):
        self.touched += 1
        return self.live.get(key)

    def put(self, key, row, due=None):
        self.touched += 1
        self.live[key], self.stored[key], self.due[key] = row, msgspec.msgpack.encode(row), due

    def delete(self, key):
        self.touched += 1
        del self.live[key], self.stored[key], self.due[key]

    def restore(self):
        decode = msgspec.msgpack.Decoder(rules.Row).decode
        self.live = {key: decode(row) for key, row in self.stored.items()}

    def wake(self, now):
        """Returns the ticks that the timers write."""
        keys = [key for key, due in self.due.items() if due is not None and due <= now]
        return [tick for key in keys if (tick := rules.wake(self, key, now))]


def submit(rows, run_id, rule, lane="a", event_id=None, now=0, burst=UNSET, size=2, **fields):
    fields = {"key": lane, "at": now} | fields
    command = Submit(
        event=Event(run_id=run_id, agent="agent", lane=lane, source_key=b"\xff", **fields),
        payload=msgspec.Raw(b"{}".ljust(size)),
        on_conflict=rule,
        event_id=event_id,
        dedupe_for=DEDUPE_FOR,
        burst=burst,
    )
    return rules.submit(rows, command, now)


def finish(rows, run_id, seq, lane="a", at=0, restarted=UNSET):
    result = msgspec.Raw(b"{}")
    command = Finish(lane=lane, seq=seq, run_id=run_id, result=result, restarted=restarted)
    return rules.finish(rows, command, at)


@dataclass(eq=False)
class Run:
    id: str
    lane: str
    seq: int
    rule: str
    tenant: str | None
    since: int
    events: dict[str, int]  # their sizes
    terms: Burst | None = None
    held: bool = False
    sealed: bool = False
    quiet_at: int = 0
    restartable: bool = False
    restarts: str | None = None
    asked_at: int | None = None  # for the active run to make way
    interrupted: bool = False
    carried: dict[str, int] = field(default_factory=dict)

    @property
    def starts_at(self):
        return self.quiet_at and min(self.quiet_at, self.since + self.terms.max_wait * SECOND)

    @property
    def sizes(self):
        return [*self.carried.values(), *self.events.values()]


def fit(sizes, terms):
    return len(sizes) <= terms.max_events and sum(sizes) <= (terms.max_bytes or sum(sizes))


class Model:
    """Each step is made on the rules and on the lists, which must agree."""

    def __init__(self):
        self.rows, self.now, self.ticks = Rows(), SECOND, []
        self.lanes, self.seen, self.runs, self.results = defaultdict(list), {}, [], []
        self.answered = []  # events whose last run has ended, or was dropped or replaced
        self.happened = Counter()

    def submit(self, name, rule, event_id, terms=None, tenant=None, size=2, keyed=True):
        run_id, lane, now = f"run{len(self.runs)}", self.lanes[name], self.now
        if rule in ("queue", "drop"):
            terms = None
        elif rule == "collect":
            terms = terms or Burst()
        fields = {"tenant": tenant, "key": name if keyed or not terms else None}
        decision = submit(
            self.rows, run_id, rule, name, event_id, now, terms or UNSET, size, **fields
        )
        first, until = self.seen.get((name, event_id), (None, 0))
        if event_id and now < until:
            assert decision == Duplicate(run_id=run_id, of=first)
            return
        self.seen[name, event_id] = run_id, now + DEDUPE_FOR * SECOND
        assert bool(decision.admit.collects) == (rule == "collect")
        ends_debounce = rule in ("queue", "drop")
        if fields["key"] is None:
            rule, terms = "queue", None

        run = Run(run_id, name, decision.admit.seq, rule, tenant, now, {run_id: size}, terms)
        assert all(earlier.seq < run.seq for earlier in lane)
        self.runs.append(run)
        self.expected, self.loser, self.context, self.into = [], None, None, None
        self._start_if_due(lane, now)
        held = next((each for each in lane if each.held and not each.sealed), None)
        if ends_debounce and held and held.quiet_at:
            self._seal(lane, held)
        if not lane:
            state = self._open(lane, run)
        elif rule == "queue":
            state = "queued"
            lane.append(run)
        elif rule == "drop":
            state = "held"
            self.loser, self.context = run, {"dropped_by_concurrency_rule": True}
        else:
            state = "held"
            self._gather(lane, run)

        assert decision.admit.state == state
        assert decision.behind == (None if lane[0] is run else lane[0].id)
        assert list(decision.then) == self.expected
        assert (decision.append and decision.append.run_id) == self.into
        assert bool(decision.dismissal) == bool(self.loser)
        if loser := self.loser:
            dismissal = decision.dismissal
            assert dismissal.event.run_id == dismissal.dismiss.run_id == loser.id
            assert dismissal.dismiss.context == self.context
            assert dismissal.event.source_key == b"\xff"
            assert dismissal.dismiss.at > dismissal.event.at
            self.results.append(loser.id)
            self.answered += [] if self.into else loser.events
            self.happened[dismissal.outcome] += 1

    def _open(self, lane, run):
        lane.append(run)
        terms = run.terms
        run.restartable = bool(terms)
        if terms and terms.debounce and not (run.rule == "collect" and terms.max_events == 1):
            run.held, run.quiet_at = True, self.now + terms.debounce * SECOND
        return "held" if run.held else "ready"

    def _gather(self, lane, run):
        held = next((each for each in lane if each.held and not each.sealed), None)
        if held and not self._takes(lane, held, run):
            self._seal(lane, held)
            held = None
        terms = run.terms or Burst()
        if held and run.rule == "collect":
            held.events |= run.events
            self.loser, self.context, self.into = run, {"collected_into": held.id}, held.id
            held.terms, run = terms, held
        else:
            if held:
                lane.remove(held)
                self.loser = held
                self.context = {"superseded_by_concurrency_rule": True, "superseded_by": run.id}
                run.asked_at, run.restarts, run.quiet_at = (
                    held.asked_at,
                    held.restarts,
                    held.quiet_at,
                )
                run.since = held.since if held.terms or run.terms else run.since
                run.terms = run.terms or (held.terms and terms)
            run.held, run.restartable = True, bool(run.terms)
            lane.append(run)
        run.quiet_at = terms.debounce and max(run.quiet_at, self.now + terms.debounce * SECOND)
        if terms.restart and self._may_interrupt(lane, run):
            run.asked_at, lane[0].interrupted = self.now, True
            self.expected.append(Interrupt(run_id=lane[0].id, by=run.id, at=self.now))
        if run.rule == "collect" and len(run.sizes) >= terms.max_events:
            self._seal(lane, run)
        self._start_if_due(lane, self.now)

    def _takes(self, lane, held, run):
        if (held.rule, held.tenant) != (run.rule, run.tenant):
            return False
        asked = held.asked_at is not None
        if run.rule == "coalesce":
            return held is lane[-1] or not (asked or held.restarts)
        coming = lane[0].sizes if asked else []
        return held is lane[-1] and fit(coming + held.sizes + run.sizes, run.terms)

    def _may_interrupt(self, lane, run):
        active, terms = lane[0], run.terms
        return (
            lane[1:2] == [run]
            and active.restartable
            and (active.rule, active.tenant) == (run.rule, run.tenant)
            and (not active.restarts or self.now < active.since + terms.max_wait * SECOND)
            and (run.rule == "coalesce" or fit(active.sizes + run.sizes, terms))
            and (run.asked_at is None or self.now >= run.asked_at + SECOND)
        )

    def _seal(self, lane, run):
        if run.asked_at is not None:
            run.sealed = True
            self.happened["sealed before a restart"] += 1
        else:
            run.restartable &= run is lane[0]
            self._release(run)

    def _release(self, run):
        run.held = False
        self.expected.append(Release(run_id=run.id, restarts=run.restarts or UNSET))

    def _start_if_due(self, lane, at):
        if lane and (run := lane[0]).held and (run.sealed or at >= run.starts_at):
            if not run.sealed and at < run.quiet_at:
                run.restartable = False
                self.happened["started for max_wait"] += 1
            self._release(run)

    def finish(self, run, gives_way=False):
        lane, self.expected = self.lanes[run.lane], []
        restarted = gives_way and run.interrupted
        ending = finish(self.rows, run.id, run.seq, run.lane, self.now, restarted or UNSET)
        assert bool(ending) == (run in lane)
        if not ending:
            return
        was_first = run is lane[0]
        lane.remove(run)
        self.results.append(run.id)
        events = run.carried | run.events
        if was_first and lane:
            following = lane[0]
            if restarted and following.asked_at is not None:
                following.restarts, following.since = run.id, min(run.since, following.since)
                self.happened[f"restarted under {run.rule}"] += 1
                if run.rule == "collect":
                    following.carried, events = events, {}
            following.asked_at = None
            self._start_if_due(lane, self.now)
        self.answered += events
        assert [ending.release] == (self.expected or [None])

    def finish_any(self, number):
        """As an operator's cancel does, or a `Finish` that comes twice."""
        if self.runs:
            self.finish(self.runs[-1 - number % len(self.runs)])

    def finish_active(self, name, gives_way=False):
        if self.lanes[name]:
            self.finish(self.lanes[name][0], gives_way)

    def restore(self):
        self.rows.restore()

    def wait(self, seconds, timers_fire):
        self.now += int(seconds * SECOND)
        if timers_fire:
            self.ticks += self.rows.wake(self.now)

    def read_ticks(self):
        """Other commands may have come since they were written."""
        ticks, self.ticks = self.ticks, []
        for tick in ticks:
            self.expected = []
            self._start_if_due(self.lanes[tick.lane], tick.at)
            self.happened["started by a tick"] += len(self.expected)
            assert [rules.tick(self.rows, tick)] == (self.expected or [None])

    def check_timers(self):
        """A run that waits for quiet has its timer set, or a tick on its way. No other has one."""
        for name, lane in self.lanes.items():
            due = self.rows.due.get(name)
            if lane and lane[0].held:
                ticking = due is None and any(tick.lane == name for tick in self.ticks)
                assert ticking or due == lane[0].starts_at
            else:
                assert due is None

    def check_end(self):
        """Each run has one result, each event one fate, and no row is left."""
        self.restore()
        for run in self.runs:
            self.finish(run)
        self.wait(DEDUPE_FOR, timers_fire=True)
        assert sorted(self.results) == sorted(self.answered) == sorted(r.id for r in self.runs)
        assert self.rows.stored == {}
