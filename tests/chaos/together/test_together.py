"""The rules for runs that work together pass a faultless history, and catch each planted fault."""

from datetime import UTC, datetime

import pytest
from chaos.agents import SCHEDULES, SIGNALS, TICKING
from chaos.checker import History, check
from chaos.records import SECOND, Call, Freeze, Records, Verdict
from chaos.together import rules
from chaos.together.records import Letter, Run, Sent, place
from msgspec.structs import replace

SKIP = "latest:latest-tick@1970-01-01T00:00:04Z:skipped"


class Story:
    """Its runs have telling ids. The clock moves on by ten seconds for each call and result."""

    def __init__(self):
        self.records, self.now = Records(), 100
        self.together = self.records.together
        for serial, fate in enumerate((None, "retry", "cancel")):
            self._family(serial, fate)
        self._payments()
        self._ticks()
        self._tallies()
        self._requests()

    def send(self, agent, key, n, **fields):
        self.now += 1
        source = {"topic": agent, "partition": 0, "offset": len(self.together.events)}
        self.together.events[place(**source)] = Sent(agent, key, n, self.now * SECOND, **fields)
        return source

    def write(self, run_id, agent, key, n, step="undeclared"):
        self.now += 10
        at = self.now * SECOND
        call = Call(1, at, f"{run_id} {n} {step}", run_id, agent, key, n, step, at + SECOND, True)
        self.records.calls.append(call)

    def end(self, run_id, agent, key, output=None, status="completed", source=None, **context):
        self.now += 10
        at = datetime.fromtimestamp(self.now, UTC)
        self.together.runs.append(
            Run(run_id, agent, status, at, key, source, output, None, context)
        )
        self.together.verdicts[run_id] = rules.VERDICTS[status]
        return output

    def _leaf(self, run_id, agent, key, n, parent, status="completed"):
        self.write(run_id, agent, key, n)
        output = {"run": run_id, "awaited": []}
        return self.end(run_id, agent, key, output, status, parent_run_id=parent)

    def _family(self, serial, fate):
        n, key, own = serial * 3, f"{fate}.{serial}", "abc"[serial]
        source = self.send("parent", key, 0, fate=fate, serial=serial)
        parent, answers, retried = f"parent-{serial}", [], {}
        status = "cancelled" if fate == "cancel" else "completed"
        for at, lane in enumerate("abc", n):
            line, context = f"line-{at}", {}
            self.write(line, "line", lane, at)
            part = self._leaf(f"part-{at}", "part", lane, at, line, status)
            if fate == "retry" and lane == "a":
                self.end(line, "line", lane, None, "failed", parent_run_id=parent)
                self.end(parent, "parent", key, None, "failed", source)
                self.together.retries[key] = self.now + 5
                retried, context = {"retry_of": parent}, {"retry_of": line}
                parent, line = f"{parent}-again", f"{line}-again"
            output = {"run": line, "awaited": [part]}
            answers.append(
                self.end(line, "line", lane, output, status, parent_run_id=parent, **context)
            )
        if fate != "cancel":
            answers.append(self._leaf(f"triggered-{n}", "triggered", own, n, parent))
        output = {"run": parent, "awaited": answers, "delayed": f"delayed-{n}"}
        self.end(parent, "parent", key, output, status, source, **retried)
        self._leaf(f"delayed-{n}", "delayed", own, n, f"parent-{serial}")

    def _payments(self):
        self.send(SIGNALS, "k", 0, name="paid", twice=True)
        self.send(SIGNALS, "k", 1, name="tip")
        self.together.letters.append(Letter("k", 1))
        for n, taken in enumerate(([0, 2], [3])):
            source = self.send("payee", "k", n)
            self.write(f"payee-{n}", "payee", "k", n, "read_only")
            for later in () if n else (2, 3):
                self.send(SIGNALS, "k", later, name="paid")
            for signal in taken:
                self.write(f"payee-{n}", "payee", "k", signal)
            self.end(f"payee-{n}", "payee", "k", taken, source=source)

    def _ticks(self):
        self.together.ticking = 1, 9
        for agent in sorted(TICKING):
            for second in (2, 4, 6, 8) if agent in SCHEDULES["all"] else (2, 8):
                self.write(f"{agent}-{second}", agent, "tick", second)
                self.end(f"{agent}-{second}", agent, "tick", second)
        reason = "skipped 2 ticks, from 1970-01-01T00:00:04Z to 1970-01-01T00:00:06Z"
        self.together.alarms[SKIP] = Verdict(SKIP, "stuck", reason=reason)

    def _tallies(self):
        log = []
        for n, fate in enumerate((None, "fail", None, None)):
            source, found = self.send("tally", "a", n, fate=fate), {"count": len(log), "log": log}
            ending = (None, "failed") if fate else (found, "completed")
            self.end(f"tally-{n}", "tally", "a", *ending, source)
            log = log if fate else [*log, n]

    def _requests(self):
        for n, outcome in enumerate(("approved", "rejected")):
            source = self.send("desk", "a", n)
            self.end(f"desk-{n}", "desk", "a", source=source, awaits_approval=True)
            self.together.decisions[n] = outcome == "approved"
            if outcome == "approved":
                self.write(f"linked-{n}", "desk", "a", n)
            links = {"approval_of": f"desk-{n}", "approval_outcome": outcome}
            self.end(f"linked-{n}", "desk", "a", source=source, **links)

    def run(self, run_id):
        return next(run for run in self.together.runs if run.run_id == run_id)

    def call(self, run_id):
        return next(c for c in self.records.calls if c.run_id == run_id and c.step == "undeclared")

    def change(self, run_id, **fields):
        for name, value in fields.items():
            setattr(self.run(run_id), name, value)
        self.together.verdicts[run_id] = rules.VERDICTS[self.run(run_id).status]

    def lose(self, *run_ids):
        for run_id in run_ids:
            self.together.runs.remove(self.run(run_id))

    def lose_write(self, run_id):
        self.records.calls.remove(self.call(run_id))

    def run_again(self, run_id):
        self.together.runs.append(replace(self.run(run_id), run_id="other"))
        self.together.verdicts["other"] = self.together.verdicts[run_id]

    def write_again(self, run_id):
        call = self.call(run_id)
        self.write("other", call.agent, call.key, call.n)

    def move(self, run_id, began, seconds=1):
        call = self.call(run_id)
        call.began, call.ended = began, began + seconds * SECOND

    def forget(self, run_id):
        """A restore has forgotten its end, and no other."""
        at = self.run(run_id).ended
        self.together.forgotten.append((at - 1, at + 1))

    def kinds(self):
        return set(check(self.records))


@pytest.fixture
def story():
    return Story()


def test_a_faultless_history_passes_and_uses_every_feature(story):
    assert check(story.records) == {}
    assert all(rules.exercised(History(story.records)).values())
    assert not any(rules.exercised(History(Records())).values())


PLANTED = {
    "child_twice": [lambda s: s.run_again("line-6"), lambda s: s.run_again("part-6")],
    "child_lost": [
        lambda s: s.lose("delayed-6"),
        lambda s: s.change("delayed-6", status="cancelled"),
    ],
    "child_outlived": [lambda s: s.change("part-6", ended_at=s.run("delayed-6").ended_at)],
    "parent_stranded": [lambda s: s.change("parent-0", status="failed")],
    "wrong_output": [
        lambda s: s.run("parent-0").output["awaited"].reverse(),
        lambda s: s.run("parent-0").output.update(delayed="other"),
        lambda s: s.lose("part-1"),
        lambda s: s.run("payee-1").output.append(9),
    ],
    "effect_twice": [
        lambda s, run_id=run_id: s.write_again(run_id)
        for run_id in ("line-3", "triggered-0", "payee-0", "ticks-4", "linked-0")
    ],
    "effect_lost": [
        lambda s, run_id=run_id: s.lose_write(run_id)
        for run_id in ("line-3", "part-0", "payee-0", "ticks-4", "linked-0")
    ],
    "overlap": [
        lambda s: s.move("line-3", s.call("line-0").began + 1),
        lambda s: s.move("payee-1", s.call("payee-0").ended + 1),
    ],
    "started_early": [
        lambda s: s.move("delayed-0", 102 * SECOND),
        lambda s: s.change("ticks-8", ended_at=datetime.fromtimestamp(7, UTC)),
    ],
    "signal_lost": [lambda s: s.together.letters.clear(), lambda s: s.run("payee-0").output.pop()],
    "signal_twice": [
        lambda s: s.run("payee-1").output.append(3),
        lambda s: s.run("payee-1").output.append(1),
        lambda s: s.together.letters.append(Letter("k", 1)),
    ],
    "order": [lambda s: s.run("payee-0").output.reverse()],
    "dead_letter": [
        lambda s: s.together.letters.append(Letter("k", s.run("payee-1").output.pop())),
        lambda s: s.together.letters.append(Letter("k", 0, in_doubt=True)),
    ],
    "tick_lost": [lambda s: s.lose("ticks-too-2"), lambda s: s.together.alarms.clear()],
    "tick_twice": [lambda s: s.run_again("latest-tick-8")],
    "state_broken": [
        lambda s: s.change("tally-2", output={"count": 2, "log": [0, 1]}),
        lambda s: s.change("tally-3", output=s.run("tally-2").output),
        lambda s: s.run("tally-3").output.update(count=3),
    ],
    "approval_lost": [lambda s: s.lose("linked-0")],
    "not_approved": [lambda s: s.write("linked-1", "desk", "a", 1)],
    "event_lost": [lambda s: s.lose("tally-1")],
    "result_twice": [lambda s: s.run_again("linked-0"), lambda s: s.run_again("tally-1")],
    "wrong_result": [
        lambda s: s.end("other", "line", "a", parent_run_id="nobody"),
        lambda s: s.end("other", "ticks", "tick", status="failed"),
        lambda s: s.change("linked-0", status="failed"),
        lambda s: s.change("payee-1", status="failed"),
    ],
    "wrong_verdict": [
        lambda s: s.together.verdicts.update({"parent-0": "waiting"}),
        lambda s: s.together.alarms.update(
            {SKIP.replace("skipped", "overdue"): Verdict("", "stuck")}
        ),
        lambda s: setattr(s.together.alarms[SKIP], "reason", f"{SKIP} to 1970-01-01T00:00:08Z"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "plant"), [(kind, plant) for kind, plants in PLANTED.items() for plant in plants]
)
def test_a_planted_fault_is_caught(story, kind, plant):
    plant(story)
    assert story.kinds() == {kind}


def test_a_schedule_that_catches_up_on_all_may_skip_nothing(story):
    story.lose("ticks-4")
    story.together.alarms[SKIP.replace("latest-tick", "ticks")] = Verdict("", "stuck", reason=SKIP)
    assert story.kinds() == {"tick_lost"}


def test_a_restore_loses_only_the_delayed_child_of_a_run_that_it_forgot(story):
    story.lose("delayed-0")
    story.forget("parent-2")
    assert story.kinds() == {"child_lost"}
    story.forget("parent-0")
    assert story.kinds() == set()


def test_the_retry_of_a_forgotten_run_may_start_new_children_but_repeat_no_write(story):
    story.run_again("part-3")
    assert story.kinds() == {"child_twice"}
    story.forget("line-3")
    assert story.kinds() == set()
    story.write_again("part-3")
    assert story.kinds() == {"effect_twice"}


def test_a_signal_is_in_doubt_only_if_a_run_of_its_key_was_forgotten(story):
    story.together.letters.append(Letter("k", 0, in_doubt=True))
    story.forget("payee-0")
    assert story.kinds() == set()
    story.run("payee-1").output.insert(0, 2)
    assert story.kinds() == {"signal_twice"}


@pytest.mark.parametrize(
    ("set_back", "reported", "kinds"),
    [
        (True, 1, set()),
        (True, 0, {"state_broken"}),
        (True, 2, {"state_broken"}),
        (False, 1, {"state_broken"}),
    ],
)
def test_a_restore_sets_a_state_back_by_what_is_reported(story, set_back, reported, kinds):
    story.forget("tally-2")
    story.together.missed_runs["a"] = reported
    if set_back:
        story.change("tally-3", output=story.run("tally-2").output)
    assert story.kinds() == kinds


def test_the_run_of_an_approval_that_a_restore_lost_is_not_green(story):
    story.lose("linked-1")
    story.forget("desk-1")
    assert story.kinds() == {"approval_lost"}
    story.together.verdicts["desk-1"] = "waiting"
    assert story.kinds() == set()


def test_a_linked_run_may_fail_only_for_a_run_that_a_restore_forgot(story):
    story.lose_write("linked-0")
    story.change("linked-0", status="failed", error="the run that asked for it is lost")
    assert story.kinds() == {"wrong_result", "effect_lost"}
    story.forget("desk-0")
    assert story.kinds() == set()


def test_a_frozen_worker_may_finish_the_call_of_a_cancelled_run_only():
    for held, kinds in ("line-0", {"overlap"}), ("line-6", set()):
        story = Story()
        call = story.call(held)
        story.write("other", "line", "a", 99)
        call.pid, call.ended = 2, (story.now + 5) * SECOND
        story.records.freezes.append(Freeze(2, call.began + 1, call.ended - 1))
        assert story.kinds() == kinds
