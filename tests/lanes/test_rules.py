"""The lane rules, against a model that keeps each lane as a plain list."""

from collections import defaultdict
from dataclasses import dataclass
from typing import get_args

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from keylane.clock import SECOND
from keylane.lanes import rules
from keylane.messages.commands import Event, Finish, OnConflict, Submit
from keylane.messages.dispatch import Duplicate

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

    def expire(self, now):
        for key in [key for key, due in self.due.items() if due is not None and due <= now]:
            self.delete(key)


@dataclass
class Run:
    id: str
    lane: str
    seq: int
    held: bool


def submit(rows, run_id, rule, lane="a", event_id=None, now=0):
    event = Event(run_id=run_id, agent="agent", lane=lane, at=now, source_key=b"\xff")
    command = Submit(
        event=event,
        payload=msgspec.Raw(b"{}"),
        on_conflict=rule,
        event_id=event_id,
        dedupe_for=DEDUPE_FOR,
    )
    return rules.submit(rows, command, now)


def finish(rows, run_id, seq, lane="a"):
    return rules.finish(rows, Finish(lane=lane, seq=seq, run_id=run_id, result=msgspec.Raw(b"{}")))


class Model:
    def __init__(self):
        self.rows, self.now = Rows(), 0
        self.lanes, self.seen, self.runs, self.results = defaultdict(list), {}, [], []

    def submit(self, name, rule, event_id):
        run_id, lane = f"run{len(self.runs)}", self.lanes[name]
        decision = submit(self.rows, run_id, rule, name, event_id, self.now)
        first, until = self.seen.get((name, event_id), (None, 0))
        if event_id and self.now < until:
            assert decision == Duplicate(run_id=run_id, of=first)
            return
        self.seen[name, event_id] = run_id, self.now + DEDUPE_FOR * SECOND

        run = Run(run_id, name, decision.admit.seq, held=bool(lane) and rule != "queue")
        assert decision.admit.state == ("held" if run.held else "queued" if lane else "ready")
        assert decision.behind == (lane[0].id if lane else None)
        assert all(earlier.seq < run.seq for earlier in lane)
        loser, context = None, None
        if lane and rule == "drop":
            loser, context = run, {"dropped_by_concurrency_rule": True}
        elif rule == "coalesce":
            loser = next((earlier for earlier in lane if earlier.held), None)
            context = {"superseded_by_concurrency_rule": True, "superseded_by": run_id}
        lane.append(run)
        self.runs.append(run)

        assert bool(decision.dismissal) == bool(loser)
        if loser:
            dismissal = decision.dismissal
            assert dismissal.event.run_id == dismissal.dismiss.run_id == loser.id
            assert (dismissal.dismiss.context, dismissal.event.source_key) == (context, b"\xff")
            assert dismissal.dismiss.at > dismissal.event.at
            lane.remove(loser)
            self.results.append(loser.id)

    def finish(self, run):
        lane = self.lanes[run.lane]
        ending = finish(self.rows, run.id, run.seq, run.lane)
        assert bool(ending) == (run in lane)
        if ending:
            lane.remove(run)
            self.results.append(run.id)
            released = lane[0].id if lane and lane[0].held else None
            assert (ending.release and ending.release.run_id) == released
            if released:
                lane[0].held = False

    def finish_any(self, number):
        if self.runs:
            self.finish(self.runs[-1 - number % len(self.runs)])

    def finish_active(self, name):
        if self.lanes[name]:
            self.finish(self.lanes[name][0])

    def restore(self):
        self.rows.restore()

    def wait(self, seconds, timers_fire):
        self.now += seconds * SECOND
        if timers_fire:
            self.rows.expire(self.now)


lanes = st.sampled_from("aaab")
submits = st.tuples(
    st.just("submit"),
    lanes,
    st.sampled_from(["queue", *get_args(OnConflict)]),
    st.sampled_from([None, None, None, "x", "y"]),
)
others = st.one_of(
    st.tuples(st.just("finish_any"), st.integers(0, 8)),
    st.tuples(st.just("finish_active"), lanes),
    st.tuples(st.just("restore")),
    st.tuples(st.just("wait"), st.integers(0, 12), st.booleans()),
)


@settings(max_examples=300)
@given(st.lists(st.booleans().flatmap(lambda new: submits if new else others), min_size=25))
def test_the_rules_agree_with_the_model(steps):
    model = Model()
    for name, *arguments in steps:
        getattr(model, name)(*arguments)

    model.restore()
    for run in model.runs:
        model.finish(run)
    model.wait(DEDUPE_FOR, timers_fire=True)
    assert sorted(model.results) == sorted(run.id for run in model.runs)
    assert model.rows.stored == {}


def test_a_command_costs_the_same_after_many_runs_have_left_the_middle():
    rows = Rows()
    submit(rows, "active", "queue")
    for number in range(2000):
        last = submit(rows, f"run{number}", "coalesce").admit
    assert len(rows.stored) == 2

    rows.touched = 0
    assert finish(rows, "active", 0).release.run_id == last.event.run_id
    assert rows.touched <= 4
