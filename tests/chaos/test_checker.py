"""The checker passes a faultless history, and catches a planted fault of each kind."""

import subprocess
import sys
from pathlib import Path

import pytest
from chaos.agents import AGENTS
from chaos.checker import check
from chaos.faults import schedule
from chaos.records import Call, Event, Freeze, Records, Result, Source, read_calls
from msgspec.structs import replace

SECOND = 10**9
WORKER, OTHER = 1, 2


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
    ("crash", lambda s: s.records.crashes.append("a node ended by itself")),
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
