"""The archive example, with its worker killed at every point of every step.

All the cases run side by side, each held at its own point, and one `kill -9` hits them all.
"""

import http.client
import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from engine.matrix_project import ROWS, agent_of, files
from support.waiting import wait_until
from support.world import World

from keylane.local.process import ChildProcess
from keylane.operations import waits

CALL = ["before", "on the way", "during", "succeeded", "stored"]
POINTS = {
    "generate": CALL,
    "copy_file": [*CALL, "verifying"],
    "approval": ["waiting", "decided while no worker is up", "stored"],
    "write_to_device": [*CALL, "verifying"],
    "read_back": CALL,
}
WRITES = ("copy_file", "write_to_device")
IN_FLIGHT = ("on the way", "during", "succeeded")
CASES = [f"{row}/{step}/{point}" for row in ROWS for step in POINTS for point in POINTS[step]]
WITHOUT_LEDGER = [
    f"{row}/{step}/{point}/no ledger"
    for row in ("reconcile", "undeclared")
    for step in WRITES
    for point in ("during", "succeeded")
]
# Takes out of a run's journal everything that says how far its calls had come.
FORGET_THE_LEDGER = """
    update journal set body = jsonb_set(body::jsonb, '{entries}', jsonb_path_query_array(
        body::jsonb, '$.entries[*] ? (@.type != "advanced")'))::text
    where run_id = %s and body::jsonb ->> 'type' = 'checkpoint'
"""


class Matrix:
    def __init__(self, world, port):
        self.world = world
        self.port = port
        self.sent = {}
        self.resolved = Counter()

    def ask(self, action, **arguments):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", f"/{action}", json.dumps(arguments))
        return json.load(connection.getresponse())

    def send(self, cases):
        for case in cases:
            agent = agent_of(case.partition("/")[0])
            self.sent[case] = self.world.send(agent, path=case, device=case, library="library")
        self.case_of = {sent.run_id: case for case, sent in self.sent.items()}

    def approve(self, but=()):
        """Approve what is open, and return the cases that were left waiting."""
        left = set()
        for approval in waits.list_approvals(self.world.db, limit=1000):
            case = self.case_of[approval.run_id]
            if case.endswith(but):
                left.add(case)
            else:
                waits.decide_approval(self.world.db, approval.resume_token, True, "owner")
        return left

    def resolve(self):
        """As an operator who looks at the destination."""
        for effect in waits.list_effects(self.world.db):
            case, operation = self.case_of[effect.run_id], effect.operation_id
            step = effect.target.partition(".")[2]
            found = self.ask("find", case=case, step=step, operation=operation)
            result = json.dumps(*found).encode() if found else None
            artifacts, token = self.world.artifacts, effect.resume_token
            waits.resolve_effect(self.world.db, artifacts, token, bool(found), result, "op")
            self.resolved[case] += 1

    def all_ended(self):
        self.approve()
        self.resolve()
        return len(self.world.results()) >= len(self.sent)

    def all_held(self):
        waiting = self.approve(but=("waiting", "no worker is up"))
        return len(waiting) + len(self.ask("counts")["held"]) == len(CASES + WITHOUT_LEDGER)

    def play(self):
        world = self.world
        world.start("router", "scheduler", wait=False)
        worker = world.start("worker")
        self.send(f"{row}/no/crash" for row in ROWS)
        wait_until(self.all_ended, what="the uninterrupted runs")
        self.send(CASES + WITHOUT_LEDGER)
        wait_until(self.all_held, what="each run to reach its point")
        for case in CASES:
            if case.endswith(("waiting", "no worker is up")):
                self.sent[case].reaches("waiting")

        worker.kill()
        self.before = {case: sent.show() for case, sent in self.sent.items()}
        self.ask("release")
        self.approve(but="waiting")
        for case in WITHOUT_LEDGER:
            world.db.execute(FORGET_THE_LEDGER, [self.sent[case].run_id])
        world.start("worker")
        wait_until(self.all_ended, what="every run to end")
        self.after = {case: sent.show() for case, sent in self.sent.items()}
        self.counts = self.ask("counts")

    def summary(self, case):
        """What must be the same as in a run that did not crash."""
        run = self.after[case]
        summary = {
            "actions": [step for step, _ in self.counts["applied"].get(case, [])],
            "end": [run["status"], run["output"], run["lease_owner"]],
            "steps": [[s["kind"], s["name"], s["status"], s["output"]] for s in run["steps"]],
            "effects": [[e["target"], e["state"], e["result"]] for e in run["effects"]],
            "approvals": [w["outcome"] for w in run["waits"] if w["kind"] == "approval"],
            "open waits": [wait for wait in run["waits"] if wait["state"] == "open"],
        }
        summary["steps"] = [step for step in summary["steps"] if step[0] != "before"]
        return json.loads(json.dumps(summary).replace(case, "CASE"))

    def usual(self, case):
        return self.summary(f"{case.partition('/')[0]}/no/crash")


@pytest.fixture(scope="module")
def matrix(services, tmp_path_factory):
    command = [sys.executable, "-m", "engine.destination"]
    destination = ChildProcess(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    try:
        port = int(destination.process.stdout.readline())
        url = f"http://127.0.0.1:{port}/v1"
        env = {"DESTINATION": port, "KEYLANE_PROVIDER_SCRIPTED_BASE_URL": url}
        with World(services, tmp_path_factory.mktemp("matrix"), env) as world:
            world.write(files())
            matrix = Matrix(world, port)
            matrix.play()
            yield matrix
    finally:
        destination.end(signal.SIGKILL)


@pytest.mark.parametrize("row", ROWS)
def test_the_uninterrupted_run_is_worth_comparing_with(matrix, row):
    usual = matrix.usual(row)
    assert usual["end"] == [
        "completed",
        {"title": "Morning birds", "copy": "CASE", "slot": "CASE"},
        None,
    ]
    assert usual["actions"] == ([] if row == "read_only" else list(WRITES))
    assert usual["approvals"] == ["approved"]


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_matches_an_uninterrupted_one(matrix, case):
    row, step, point = case.split("/")
    before, after = matrix.before[case], matrix.after[case]
    assert before["status"] in ("running", "waiting")
    assert matrix.summary(case) == matrix.usual(case)
    assert [r["run_id"] for r in matrix.world.results()].count(after["run_id"]) == 1

    # Nothing that was stored is lost or changed: outputs, operation ids and tokens.
    assert after["history"][: len(before["history"])] == before["history"]
    for was, now in zip(before["steps"], after["steps"], strict=False):
        assert was == now if was["ended_at"] else was["operation_id"] == now["operation_id"]

    # The destination is called again only where the declaration allows it, and with the same id.
    may_repeat = row in ("read_only", "idempotent") or step not in WRITES
    again = [step] if may_repeat and point in ("during", "succeeded") else []
    received = matrix.counts["received"][case]
    assert sorted(name for name, _ in received) == sorted(
        ["generate", *WRITES, "read_back", *again]
    )
    ids = {s["name"].partition(".")[2]: s["operation_id"] for s in after["steps"]}
    assert all(operation == ids.get(name) for name, operation in received)

    in_doubt = step in WRITES and point in IN_FLIGHT
    assert matrix.resolved[case] == (in_doubt and row == "undeclared")
    assert ("settle" in [wait["kind"] for wait in after["waits"]]) <= in_doubt

    # Checkpoints have no gap, and the lease passes once, from the killed worker to the next.
    stored = [line for line in after["history"] if line["checkpoint"]]
    versions = sorted({line["checkpoint"] for line in stored})
    assert versions == list(range(1, after["checkpoint_version"] + 1))
    owners = [line["worker"] for line in stored]
    early = sum(line["checkpoint"] <= before["checkpoint_version"] for line in stored)
    assert set(owners[:early]) == {before["lease_owner"] or owners[0]}
    assert len(set(owners[early:])) == 1 and owners[-1] != owners[0]


@pytest.mark.parametrize("case", WITHOUT_LEDGER)
def test_the_comparison_fails_without_the_ledger(matrix, case):
    step = case.split("/")[1]
    assert matrix.summary(case)["actions"] == sorted([*matrix.usual(case)["actions"], step])
