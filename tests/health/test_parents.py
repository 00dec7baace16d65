"""A parent is as well as the children that it awaits. Time is the aggregator's argument."""

import json
import random
from datetime import timedelta

import pytest
from confluent_kafka import Message
from engine.children.family_project import do, files
from support.receipts import NOON, after_noon, receipt, validate
from support.system import write_files

from keylane import clock
from keylane.health import evidence
from keylane.health.aggregator import Aggregator, EvidenceRow
from keylane.health.report import judge
from keylane.messages.reading import read_receipt
from keylane.messages.receipts import WHILE_HEALTHY
from keylane.settings import Settings
from keylane.streams.output import Batch
from keylane.streams.rows import RowStore
from keylane.streams.table import ChangelogTable
from keylane.testing import Sandbox

DAY = 86400


class Health:
    """One partition, which reads what it writes to `health`."""

    def __init__(self):
        self.handler = Aggregator(Settings(retention_days=30))
        self.table = ChangelogTable(RowStore(2**20), EvidenceRow)
        self.verdicts, self.words, self.letters = {}, [], []

    def at(self, seconds, *records):
        now = clock.from_datetime(NOON) + seconds * clock.SECOND
        while True:
            out = Batch("aggregator", "dead-letters", 2**20)
            messages = [Message(value=json.dumps(each).encode()) for each in records]
            self.handler.handle(messages, self.table, out, now)
            self.handler.wake(self.table.due(now, 10**6), self.table, out, now)
            self.table.changes()
            self.table.commit()
            sent = [(topic, json.loads(value)) for topic, value, *_ in out.records if value]
            self.verdicts |= {it["run_id"]: it for topic, it in sent if topic.endswith("verdicts")}
            self.letters += [it for topic, it in sent if topic == "dead-letters"]
            records = [it for topic, it in sent if topic.endswith("health")]
            self.words += records
            if not records:
                return

    def of(self, run_id):
        return self.verdicts[run_id]["verdict"], self.verdicts[run_id]["reason"]


def running(run_id, at=0):
    return receipt("status", at, run_id, status="running")


def awaits(parent, child, at=1):
    terms = {"owner": f"child run {child}", "deadline": WHILE_HEALTHY, "resume_token": child}
    return (
        receipt("wait", at, parent, wait_id=child, state="open", **terms),
        receipt("awaited", at, child, parent_workflow_id="w", parent_run_id=parent, wait_id=child),
    )


def test_a_parent_waits_without_a_deadline_while_its_child_is_queued_or_validly_waits():
    health = Health()
    health.at(1, running("p"), *awaits("p", "c"))
    assert "c" not in health.verdicts
    health.at(2, receipt("status", 2, "c", status="queued"))
    health.at(DAY)
    assert health.of("p") == ("waiting", "it awaits its child run c")
    assert "deadline" not in health.verdicts["p"]["evidence"]["wait"]
    terms = {"owner": "finance", "deadline": 90 * DAY, "resume_token": "t"}
    approval = receipt("wait", DAY, "c", wait_id="t", state="open", **terms)
    health.at(DAY, running("c", DAY), approval)
    health.at(89 * DAY)
    assert (health.of("p")[0], health.words) == ("waiting", [])
    health.at(91 * DAY)
    assert health.of("p")[1].startswith("its child run c is stuck: wait t with finance was due")


def test_trouble_rises_through_grandchildren_past_healthy_siblings_and_clears():
    health = Health()
    siblings = [each for n in range(30) for each in awaits("p", f"s{n}", 2)]
    health.at(2, *map(running, "pcg"), *awaits("p", "c"), *awaits("c", "g"), *siblings)
    assert health.of("p") == ("waiting", "it awaits its children")
    health.at(400)
    cause = "run g is stuck: the run is silent"
    assert health.of("c") == ("stuck", f"its child {cause}")
    assert health.of("p") == ("stuck", f"its child run c is held up, because {cause}")
    assert health.verdicts["p"]["at"] == health.verdicts["g"]["at"]
    health.at(401, running("g", 401))
    assert [health.of(each)[0] for each in "pcg"] == ["waiting", "waiting", "working"]
    unknown = receipt("effect", 402, "g", operation_id="o", target="pay", state="unknown")
    health.at(402, unknown)
    assert "run g has an uncertain effect" in health.of("p")[1]
    for each in (*awaits("p", "c"), health.words[-1]):
        validate("receipts", each)


def test_a_parent_that_does_not_go_on_after_its_child_has_ended_is_stuck():
    health = Health()
    health.at(1, running("p"), running("c"), *awaits("p", "c"))
    health.at(1000, receipt("status", 1000, "c", status="failed"))
    assert health.of("p") == ("waiting", "its child run c has just ended")
    health.at(1061)
    assert health.of("p") == ("stuck", "its child run c has ended, and it has not gone on")


@pytest.mark.parametrize("seed", range(20))
def test_no_word_of_a_child_reopens_a_closed_wait_in_any_order(seed):
    health = Health()
    closed = receipt("wait", 2, "p", wait_id="c", state="closed")
    unknown = receipt("effect", 400, "c", operation_id="o", target="pay", state="unknown")
    records = [running("p", 400), running("c"), *awaits("p", "c"), closed, unknown] * 2
    random.Random(seed).shuffle(records)
    for each in records:
        health.at(400, each)
    assert health.words
    assert (health.of("p")[0], health.of("c")[0]) == ("working", "uncertain_effect")


def test_a_child_that_outlives_its_forgotten_parent_leaves_no_trace_of_it():
    health = Health()
    ended = receipt("status", 2, "p", status="failed")
    health.at(2, running("p"), *awaits("p", "c"), ended, receipt("status", 1, "c", status="queued"))
    health.at(31 * DAY)
    health.at(62 * DAY)
    del health.verdicts["p"]
    health.at(63 * DAY, receipt("status", 63 * DAY, "c", status="completed"))
    assert health.words
    assert (health.letters, "p" in health.verdicts) == ([], False)


def test_receipts_in_a_file_are_judged_alike():
    records = [*map(running, "pcg"), *awaits("p", "c"), *awaits("c", "g")]
    receipts = [read_receipt(json.dumps(each).encode()) for each in records]
    assert [it.verdict for it in judge(receipts, after_noon(9))] == ["waiting"] * 2 + ["working"]
    assert [it.verdict for it in judge(receipts, after_noon(400))] == ["stuck"] * 3


def test_the_run_that_collects_children_answers_for_them_to_each_parent():
    health = Health()
    health.at(1, *map(running, "pq"), *awaits("p", "c"), *awaits("q", "d"))
    into = {"status": "cancelled", "continued_in": "h"}
    health.at(2, running("h", 2), *(receipt("status", 2, each, **into) for each in "cd"))
    health.at(200)
    assert health.of("p") == health.of("q") == ("waiting", "it awaits its child run h")
    health.at(400)
    assert (
        health.of("p") == health.of("q") == ("stuck", "its child run h is stuck: the run is silent")
    )


def test_a_parent_that_leaves_quarantine_awaits_its_child_again(tmp_path):
    write_files(tmp_path / "old", files())
    changed = files()["workflows/family.py"].replace(
        "obey(run, payload):", "obey(run, payload, _=0):"
    )
    write_files(tmp_path / "new", files() | {"workflows/family.py": changed})
    box = Sandbox(tmp_path / "old")
    run = box.run(
        "parent", do(["agent", "child", do(["signal", "go"])], ["agent", "doubler", {"n": 1}])
    )

    def judged():
        sent = [read_receipt(json.dumps(it).encode()) for it in run.receipts]
        [found] = judge(sent, max(each.at for each in sent) + timedelta(seconds=1))
        return found.verdict, found.reason

    waiting = "waiting", f"it awaits its child run {run.children[0].id}"
    assert judged() == waiting
    box.deploy(tmp_path / "new")
    assert run.advance().status == "quarantined"
    assert judged() == ("stuck", "the run is quarantined")
    assert run.migrate().status == "waiting"
    assert judged() == waiting


def test_a_slow_child_is_not_forgotten_among_any_number_of_quick_ones(monkeypatch):
    monkeypatch.setattr(evidence, "MAX_WAITS", 32)

    def quick(child, at):
        return awaits("p", child, at)[0], receipt(
            "wait", at + 1, "p", wait_id=child, state="closed"
        )

    health = Health()
    health.at(1, running("p"), *awaits("p", "slow"))
    for n in range(8):
        batch = [each for m in range(10) for each in quick(f"c{n}-{m}", 2 + 2 * n)]
        for each in (batch[::2], batch[1::2]):
            health.at(3 + 2 * n, *each)
    health.at(DAY)
    assert health.of("p") == ("waiting", "it awaits its children")
