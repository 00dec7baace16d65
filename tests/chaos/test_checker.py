"""The checker passes a faultless history, and catches a planted fault of each kind."""

import subprocess
import sys
from pathlib import Path

import pytest
from chaos.agents import AGENTS, MAX_ABANDONED_THREADS, POISONS
from chaos.bystanders import Harm
from chaos.checker import check
from chaos.faults import schedule
from chaos.load import plan_events
from chaos.records import (
    SECOND,
    Call,
    Event,
    Freeze,
    Outage,
    Process,
    Quarantine,
    Records,
    Result,
    Source,
    Strike,
    read_calls,
)
from msgspec.structs import replace

WORKER, OTHER = 1, 2
SERVICE, APART, TOOL = "service", "apart_process", "tool_process"


class Story:
    """A faultless history, in which each call takes a second and the next follows nine later."""

    def __init__(self):
        self.records, self.now = Records(), 0
        for n in range(3):
            self.run("queue", n)
            self.run("narrow", 0, key=f"x{n}")
            self.run("narrow", 0, key=f"y{n}")
        self.run("narrow", 0)
        self.run("steps", 0, verdict="healthy_complete")
        self.run("steps", 1, verdict="false_success", fate="undelivered")
        self.run("drop", 0)
        self.run("drop", 1, dropped_by_concurrency_rule=True)
        self.run("coalesce", 0)
        self.run("coalesce", 1, superseded_by="coalesce-k-2")
        self.run("coalesce", 2)
        self.records.processes[WORKER] = Process(SERVICE, 0, 0, "node-1")
        for name in POISONS:
            self.poison(name)

    def poison(self, name):
        """A fatal one ends a worker, with a run's call in flight, and then a process of its own."""
        poison, run_id = POISONS[name], f"{name}-k-0"
        verdict = "unverified" if poison.status == "completed" else poison.status
        self.run(name, 0, verdict=verdict, fate="poison")
        change(self.result(run_id), status=poison.status, error=" ".join(poison.words))
        if poison.status != "completed" and name != "gathers":
            self.records.calls.pop()
        if poison.fatal:
            self.strike(name, SERVICE, cuts=name)
            self.strike(name, APART)
            self.quarantine(name, "poison", *poison.words)
        elif name == "isolated":
            self.strike(name, TOOL)
        else:
            self.records.strikes.append(Strike(WORKER, self.now, name, "k", 0))
        if poison.step:
            self.run(name, 1)

    def strike(self, name, kind, cuts=None):
        """It ends a new process. The `queue` run of the key `cuts` has a call in flight there."""
        records, self.now = self.records, self.now + 10 * SECOND
        pid = 100 + len(records.processes)
        records.processes[pid] = Process(kind, 0, 1, "node-2")
        records.strikes.append(Strike(pid, self.now, name, "k", 0))
        records.exits[pid] = self.now + SECOND
        if cuts:
            self.cut_off(pid, cuts)
        return pid

    def cut_off(self, pid, key):
        began, run_id = self.records.exits[pid] - 2 * SECOND, f"queue-{key}-0"
        if run_id not in self.records.verdicts:
            self.run("queue", 0, key=key)
        self.repeat(self.call(run_id), pid=pid, began=began, ended=None, done=False)

    def strikes(self, name):
        return [strike for strike in self.records.strikes if strike.agent == name]

    def quarantine(self, agent, fate, reason="", stack=""):
        seen = Quarantine(f"{agent}-k-0", agent, "k", 0, fate, reason, stack)
        self.records.quarantines.append(seen)

    def run(self, agent, n, key="k", verdict="unverified", fate=None, **cancelled):
        records, run_id = self.records, f"{agent}-{key}-{n}"
        source = Source(agent, 0, len(records.events))
        records.events[source] = Event(key, n, fate, agent)
        status, written = ("cancelled", 1) if cancelled else ("completed", 2)
        records.results.append(Result(run_id, agent, status, source, n, cancelled, written))
        records.verdicts[run_id] = ["queued", "cancelled" if cancelled else verdict]
        for step in () if cancelled else AGENTS[agent].steps:
            self.now += 10 * SECOND
            where = f"{run_id}-{step}", run_id, agent, key, n, step
            records.calls.append(Call(WORKER, self.now, *where, self.now + SECOND, True))

    def result(self, run_id):
        return next(result for result in self.records.results if result.run_id == run_id)

    def call(self, run_id, step=None):
        calls = self.records.calls
        return next(c for c in calls if c.run_id == run_id and step in (None, c.step))

    def repeat(self, call, after=2, **changes):
        times = {"began": call.began + after * SECOND, "ended": call.began + (after + 1) * SECOND}
        self.records.calls.append(replace(call, **{"pid": OTHER} | times | changes))

    def freeze(self, call, seconds):
        """The worker freezes during this call, and finishes it when it thaws."""
        thawed = call.began + seconds * SECOND
        call.pid, call.ended = 99, thawed + 1
        self.records.freezes.append(Freeze(99, call.began + 1, thawed))

    def kinds(self):
        return set(check(self.records))


def change(item, **fields):
    for name, value in fields.items():
        setattr(item, name, value)


def lose_an_event(s):
    s.records.events[Source("queue", 0, 999)] = Event("k", 3, None, "queue")


def swap_two_runs(s):
    change(s.call("queue-k-1"), began=1, ended=2)


def start_between_two_steps(s):
    began = s.call("steps-k-0", "undeclared").began - 2 * SECOND
    change(s.call("steps-k-1", "read_only"), began=began, ended=began + 1)


def run_seven_at_once(s):
    for call in s.records.calls:
        if call.agent == "narrow":
            change(call, began=1, ended=2)


def start_a_dropped_run(s):
    s.repeat(s.call("drop-k-0"), run_id="drop-k-1", n=1, operation_id="new")


def send_after_results(s, run_id):
    change(s.records.events[s.result(run_id).source], after_results=True)


def verdicts(s, run_id, *given):
    s.records.verdicts[run_id] = list(given)


def end_as(s, run_id, status):
    change(s.result(run_id), status=status)
    verdicts(s, run_id, "unverified" if status == "completed" else status)


def strike_again(s, kind, cuts=None):
    """Between a segfault's strike on a worker and the one that convicts it."""
    first, last = s.strikes("segfaults")
    s.records.strikes.remove(last)
    pid = s.strike("segfaults", kind, cuts)
    s.strike("segfaults", APART)
    return first, next(strike for strike in s.records.strikes if strike.pid == pid)


def end_a_worker(s, name):
    s.strike(name, SERVICE, cuts="x")


def lose_a_worker(s, at=None, **how):
    s.records.processes[50] = Process(SERVICE, 0, 0, "node-1", **how)
    s.records.exits[50] = at or s.now + 20 * SECOND
    s.cut_off(50, "x")


def end_the_worker_of_an_isolated_call(s):
    [strike] = s.strikes("isolated")
    lose_a_worker(s, at=strike.at + SECOND)
    change(s.records.processes[strike.pid], parent=50)


def hang_too_often(s, pid):
    s.records.strikes += [Strike(pid, 1, "hangs", "k", 0)] * MAX_ABANDONED_THREADS


def replace_a_worker_during_a_call(s):
    lose_a_worker(s, at=3 * SECOND, exited=True)
    hang_too_often(s, 50)


PLANTED = [
    ("event_lost", lose_an_event),
    ("result_twice", lambda s: s.records.results.append(s.result("queue-k-1"))),
    ("wrong_result", lambda s: change(s.result("queue-k-1"), output=7)),
    ("order", swap_two_runs),
    ("overlap", lambda s: change(s.call("queue-k-0"), ended=s.call("queue-k-1").ended)),
    ("overlap", lambda s: change(s.call("queue-k-0"), ended=None)),
    ("overlap", start_between_two_steps),
    ("cap_exceeded", run_seven_at_once),
    ("effect_twice", lambda s: s.repeat(s.call("narrow-k-0"))),
    ("effect_twice", lambda s: s.repeat(s.call("coalesce-k-0"))),
    ("effect_twice", lambda s: s.repeat(s.call("queue-k-0"), run_id="another")),
    ("effect_lost", lambda s: change(s.call("steps-k-0", "reconciled"), done=False)),
    ("operation_id", lambda s: s.repeat(s.call("queue-k-0"), operation_id="new", done=False)),
    ("operation_id", lambda s: change(s.call("queue-k-0"), operation_id="queue-k-1-idempotent")),
    ("step_repeated", lambda s: s.repeat(s.call("steps-k-0", "read_only"), after=12)),
    ("rule_broken", start_a_dropped_run),
    ("rule_broken", lambda s: change(s.result("drop-k-1"), written=3)),
    ("rule_broken", lambda s: change(s.result("coalesce-k-1"), context={"superseded_by": "x"})),
    ("told_too_soon", lambda s: send_after_results(s, "drop-k-1")),
    ("told_too_soon", lambda s: send_after_results(s, "coalesce-k-1")),
    ("wrong_verdict", lambda s: verdicts(s, "queue-k-0", "unverified", "working")),
    ("wrong_verdict", lambda s: verdicts(s, "queue-k-0")),
    ("wrong_verdict", lambda s: verdicts(s, "steps-k-1", "healthy_complete", "false_success")),
    ("left_waiting", lambda s: verdicts(s, "ghost", "queued")),
    ("left_waiting", lambda s: s.records.waiting.append("a run is queued")),
    ("dead_letter", lambda s: s.records.dead_letters.append(b"{}")),
    ("crash", lambda s: s.records.crashes.append("a node has a traceback")),
    ("crash", lose_a_worker),
    ("crash", lambda s: lose_a_worker(s, killed=True, reported_lost=True)),
    ("node_exited", lambda s: s.records.node_exits.append("a node ended by itself")),
    ("bystander_quarantined", lambda s: s.quarantine("queue", None)),
    ("bystander_failed", lambda s: end_as(s, "queue-k-1", "failed")),
    ("bystander_failed", lambda s: end_as(s, "segfaults-k-1", "failed")),
    ("poison_ending", lambda s: end_as(s, "reports-k-0", "failed")),
    ("poison_ending", lambda s: end_as(s, "gathers-k-0", "completed")),
    ("poison_ending", lambda s: change(s.result("spins-k-0"), error="something else")),
    ("poison_ending", lambda s: change(s.records.quarantines[0], stack="")),
    ("poison_ending", lambda s: s.records.quarantines.pop()),
    ("poison_ending", lambda s: s.quarantine("exits", "poison")),
    ("poison_ending", lambda s: s.records.strikes.remove(s.strikes("reports")[0])),
    ("poison_spread", lambda s: end_a_worker(s, "spins")),
    ("poison_spread", lambda s: end_a_worker(s, "isolated")),
    ("poison_spread", end_the_worker_of_an_isolated_call),
    ("poison_spread", replace_a_worker_during_a_call),
    ("shared_twice", lambda s: strike_again(s, SERVICE)),
    ("shared_twice", lambda s: strike_again(s, APART, cuts="x")),
    ("not_convicted", lambda s: strike_again(s, APART)),
    ("not_replaced", lambda s: hang_too_often(s, WORKER)),
    ("overlap", lambda s: change(s.call("gathers-k-0"), ended=s.call("gathers-k-1").ended)),
]


@pytest.fixture
def story():
    return Story()


def test_a_faultless_history_passes(story):
    send_after_results(story, "drop-k-0")
    assert story.kinds() == set()


@pytest.mark.parametrize(("kind", "plant"), PLANTED)
def test_a_planted_fault_is_caught(story, kind, plant):
    plant(story)
    assert story.kinds() == {kind}


def test_a_bystander_may_be_cut_off_once_by_each_poison(story):
    story.cut_off(story.strikes("backtracks")[0].pid, "segfaults")
    assert story.kinds() == set()
    counts = Harm(story.records).counts()
    assert (counts["runs_cut_off"], counts["most_cuts_of_a_run"]) == (2, 2)
    assert counts["shared_processes_ended"] == 2
    strike_again(story, APART, cuts="segfaults")
    assert story.kinds() == {"shared_twice", "cut_off_twice"}


def test_a_worker_takes_its_children_with_it(story):
    worker = story.strikes("segfaults")[0].pid
    story.records.processes[50] = Process(APART, worker, 1, "node-2")
    story.records.exits[50] = story.records.exits[worker]
    story.cut_off(50, "x")
    assert story.kinds() == set()
    assert Harm(story.records).counts()["runs_cut_off"] == 3


def test_the_harness_may_kill_a_worker(story):
    lose_a_worker(story, killed=True)
    assert story.kinds() == set()


@pytest.mark.parametrize(
    ("kind", "place", "seconds_later", "gentle", "kinds"),
    [
        (APART, 1, 0, False, set()),
        (APART, None, 0, False, set()),
        (APART, 0, 0, False, {"shared_twice", "cut_off_twice"}),  # another node's
        (APART, 1, 5, False, {"shared_twice", "cut_off_twice"}),  # the loss was on record
        (APART, 1, 0, True, {"shared_twice", "cut_off_twice"}),
        (SERVICE, 1, 0, False, {"shared_twice", "cut_off_twice"}),  # it was still a suspect
    ],
)
def test_what_an_outage_excuses(story, kind, place, seconds_later, gentle, kinds):
    first, _ = strike_again(story, kind, cuts="segfaults")
    at = first.at + seconds_later * SECOND
    story.records.outages.append(Outage(place, at, at + 1, gentle))
    assert story.kinds() == kinds
    assert Harm(story.records).excused == ({} if kinds else {"shared_again": 1})


def test_a_restore_forgets_a_strike(story):
    first, _ = strike_again(story, SERVICE, cuts="segfaults")
    story.records.restores.append(first.at - 1)
    assert story.kinds() == {"shared_twice", "cut_off_twice"}
    story.records.restores.append(first.at + 1)
    assert story.kinds() == set()


def test_a_node_that_stops_may_leave_a_poison_unconvicted(story):
    _, alone = strike_again(story, APART)
    story.records.outages.append(Outage(1, alone.at, alone.at + 1, gentle=True))
    assert story.kinds() == set()
    assert Harm(story.records).excused == {"alone_again": 1}


def test_a_held_gil_is_a_freeze_only_if_the_lease_may_be_lost(story):
    strike = story.strikes("backtracks")[0]
    call = story.call("queue-backtracks-0")
    story.repeat(call, began=strike.at + 1, ended=strike.at + 2)
    assert story.kinds() == {"overlap"}
    story.records.outages.append(Outage(1, strike.at, strike.at + 1))
    assert story.kinds() == set()


def test_an_operator_may_complete_a_gather_that_was_cut_off(story):
    end_as(story, "gathers-k-0", "completed")
    story.records.vouched_for.add("gathers-k-0")
    assert story.kinds() == set()


def test_every_poison_is_in_the_load():
    events = plan_events(1, 100, brief=True)
    assert events == plan_events(1, 100, brief=True)
    assert sorted(name for name, event in events if event["fate"] == "poison") == sorted(POISONS)


def test_a_killed_workers_call_ends_with_its_process(story):
    call = story.call("narrow-k-0")
    story.repeat(call)
    change(call, pid=99, ended=None, done=False)
    story.records.exits[99] = call.began + SECOND
    assert story.kinds() == set()


@pytest.mark.parametrize(
    ("run_id", "repeated", "kinds"),
    [
        ("queue-k-0", True, set()),
        ("coalesce-k-0", True, set()),
        ("narrow-k-0", True, {"effect_twice"}),
        ("queue-k-0", False, {"overlap"}),  # nobody took over, so the key was still the call's
    ],
)
def test_what_a_freeze_excuses(story, run_id, repeated, kinds):
    call = story.call(run_id)
    if repeated:
        story.repeat(call)
    story.freeze(call, 100)
    assert story.kinds() == kinds


def test_a_thawed_worker_may_not_go_on_to_the_next_step(story):
    call = story.call("steps-k-0", "read_only")
    story.repeat(call)
    story.freeze(call, 100)
    following = story.call("steps-k-0", "idempotent")
    story.repeat(following, pid=call.pid, began=call.ended + 1, ended=call.ended + 2)
    assert story.kinds() == {"overlap"}


@pytest.mark.parametrize(
    ("step", "done", "kinds"),
    [
        ("read_only", True, set()),
        ("undeclared", False, set()),
        ("undeclared", True, {"effect_twice", "overlap"}),
        ("idempotent", True, {"effect_twice", "overlap"}),
    ],
)
def test_what_a_restore_excuses(story, step, done, kinds):
    story.repeat(story.call("steps-k-0", step), after=1000, operation_id="new", done=done)
    assert story.kinds() >= {"operation_id", "overlap"}
    story.records.restores.append(story.now + 2 * SECOND)
    assert story.kinds() == kinds


def test_the_destinations_lines_become_calls():
    lines = ["begin 7 10 op r a k 0 s 0", "begin 8 20 op r a k 0 s 0", "done 8 20 op r a k 0 s 25"]
    calls = [(call.pid, call.began, call.ended, call.done) for call in read_calls(lines)]
    assert calls == [(7, 10, None, False), (8, 20, 25, True)]


def test_the_checker_imports_nothing_of_keylanes():
    code = "import sys, chaos.checker, chaos.records; sys.exit('keylane' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def test_a_seed_gives_one_schedule():
    assert schedule(1, 45) == schedule(1, 45) != schedule(2, 45)
    assert {f.kind for f in schedule(1, 45, brief=True)} == {f.kind for f in schedule(1, 45)}


def test_an_agent_and_its_new_name_are_one():
    story = Story()
    change(story.result("queue-k-1"), agent_name="new-queue")
    assert story.kinds() == set()
    change(story.result("queue-k-2"), agent_name="new-drop")
    assert story.kinds() == {"wrong_result"}

    story = Story()
    held = story.call("queue-k-0")
    where = f"{OTHER} {held.began + 1} queue-k-1-idempotent queue-k-1 new-queue k 1 idempotent"
    story.records.calls.remove(story.call("queue-k-1"))
    story.records.calls += read_calls([f"begin {where} 0", f"done {where} {held.ended}"])
    assert story.kinds() == {"overlap"}
