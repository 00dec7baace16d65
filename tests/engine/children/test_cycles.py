"""The search for cycles, in PostgreSQL and in the sandbox, against a model that just plays on."""

import itertools
import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pytest
from engine.children.family_project import do, files
from msgspec import structs
from support.services import fresh_variables, remove_environment
from support.system import write_files
from support.waiting import wait_until_blocking

from keylane.engine.child_rows import ChildWrite
from keylane.journal.changes import Write, as_text
from keylane.settings import settings_from
from keylane.store.database import open_connection, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL
from keylane.testing import Sandbox
from keylane.testing.children.cycles import Cycles, Seat, Terms
from keylane.testing.children.table import MemoryChildren

AGENTS = {
    "one": Terms("one", 1, None, False),
    "two": Terms("two", 2, None, False),
    "capped": Terms("capped", 3, 1, False),
    "drops": Terms("drops", 2, None, True),
    "wide": Terms("wide", 10**6, None, False),
}
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def connect(services, tmp_path_factory):
    settings = settings_from(fresh_variables(services), tmp_path_factory.mktemp("cycles"))
    migrate(settings)
    with ExitStack() as stack:
        stack.callback(remove_environment, services, settings.environment)
        with open_connection(settings) as db:
            deploy(db)
        yield lambda: stack.enter_context(open_connection(settings))


def deploy(db):
    agents = [
        {
            "agent": name,
            "slots": slots,
            "definition": as_text({"concurrency": {"on_conflict": "drop" if drops else "queue"}}),
            "terms": cap and {"v": 1, "cap": cap},
        }
        for name, slots, cap, drops in AGENTS.values()
    ]
    values = {"deployment": "d", "agents": as_text(agents)}
    db.execute(SQL["introduce_deployment"], values)
    db.execute(SQL["register_worker"], values | {"name": "test", "lease": 10**12})


@pytest.fixture
def db(connect):
    with connect() as db:
        db.execute("set synchronous_commit = off")
        empty(db)
        yield db


def empty(db):
    db.execute("truncate live, ended, children, child_news, outbox")


@dataclass
class Run:
    id: str
    agent: str
    lane: str
    tenant: str | None = None
    running: bool = False


def run_of(agent, key=None, tenant=None, running=False):
    id = f"r{next(_numbers):09}"
    return Run(id, agent, f"{agent}/{key or id}", tenant, running)


def admit(db, *runs):
    rows = [(it.id, it.agent, it.lane, next(_numbers), it.tenant, it.running) for it in runs]
    db.execute(
        "insert into live (run_id, agent, lane, seq, tenant, state, created_at, owner, batch) "
        "select a, b, c, d, e, case when f then 'running' else 'waiting' end, 0, 1, 1 "
        "from unnest(%s::text[], %s::text[], %s::text[], %s::int[], %s::text[], %s::bool[]) "
        "r(a, b, c, d, e, f)",
        [list(column) for column in zip(*rows, strict=True)],
    )


def write_of(child, in_call=False):
    fields = {"agent": child.agent, "lane": child.lane, "tenant": child.tenant, "due": 0}
    link = "call:" * in_call + child.id
    return ChildWrite("start", link, True, child.id, root="", **fields)


def ask(db, *waits):
    """Each is a parent and a write, and all share a commit. Returns their refusals."""
    parents, writes = [it.id for it, _ in waits], [it for _, it in waits]
    sent = [as_text(structs.replace(each, submit="{}")) for each in writes]
    db.execute("select write_children(%s, %s)", [parents, sent])
    query = "select id, refusal from children where id = any (%s)"
    found = dict(db.execute(query, [[each.id for each in writes]]).fetchall())
    return [found[each.id] for each in writes]


class Model:
    """Runs, lanes and waits, kept alike here, in PostgreSQL and in the sandbox's table."""

    def __init__(self, db, seed):
        self.db, self.random = db, random.Random(seed)
        self.live, self.coming = [], []
        self.waits = {}  # by link: the parent and the child
        self.table = MemoryChildren(list)
        self.table.refusal = Cycles(self.table, self).refusal

    def in_lane(self, lane):
        return [run.id for run in self.live if run.lane == lane]

    def seat_of(self, run_id):
        return next(Seat(run.agent, run.tenant) for run in self.live if run.id == run_id)

    def terms_of(self, agent):
        return AGENTS[agent]

    def keeps_slot(self, run, waits):
        return any(link.startswith("call:") and it is run for link, (it, _) in waits.items())

    def has_room(self, run, executing):
        same = [each for each in executing if each.agent == run.agent]
        _, slots, cap, _ = AGENTS[run.agent]
        return len(same) < slots and (not cap or sum(it.tenant == run.tenant for it in same) < cap)

    def can_end(self, child):
        """End whatever can, until nothing does. No child that is on its way overtakes another."""
        left, waits = [*self.live, *self.coming], dict(self.waits)
        while True:
            keepers = [run for run in left if run.running and self.keeps_slot(run, waits)]
            for run in left:
                lane = [it for it in left if it.lane == run.lane and it in self.live]
                if AGENTS[run.agent].drops and run in self.coming and self.in_lane(run.lane):
                    break
                awaits = any(parent is run for parent, _ in waits.values())
                has_slot = run.running or self.has_room(run, keepers)
                if lane[:1] in ([], [run]) and has_slot and not awaits:
                    break
            else:
                return child not in left
            left.remove(run)
            waits = {link: pair for link, pair in waits.items() if pair[1] is not run}

    def new_run(self):
        pick = self.random.choice
        return run_of(pick([*AGENTS]), pick([None, "a", "a", "b"]), pick([None, '"x"', '"y"']))

    def arrive(self):
        waiting = self.coming and self.random.random() < 0.8
        run = (
            self.coming.pop(self.random.randrange(len(self.coming))) if waiting else self.new_run()
        )
        dropped = AGENTS[run.agent].drops and self.in_lane(run.lane)
        self.live.append(run)
        admit(self.db, run)
        if dropped:
            self.end(run)

    def end(self, run):
        """Its parent has yet to hear of it."""
        self.live.remove(run)
        self.waits = {link: pair for link, pair in self.waits.items() if run not in pair}
        self.table.end(run.id)
        self.db.execute("select end_runs(%s)", [as_text([{"run_id": run.id, **ENDED}])])

    def move(self, run, running):
        run.running = running
        move = "update live set state = %s, batch = batch + %s where run_id = %s"
        self.db.execute(move, ["running" if running else "waiting", int(running), run.id])

    def step(self):
        """Returns the refusal, if it was a wait."""
        firsts = [run for run in self.live if self.in_lane(run.lane)[0] == run.id]
        if self.random.random() < 0.3 or not firsts:
            return self.arrive()
        run = self.random.choice(firsts)
        if self.random.random() < 0.1:
            return self.end(run)
        if not run.running:
            if not self.has_room(run, [each for each in self.live if each.running]):
                return None
            self.move(run, True)
        child = self.new_run()
        write = write_of(child, self.random.random() < 0.6)
        self.coming.append(child)
        self.waits[write.id] = run, child
        [refusal] = ask(self.db, (run, write))
        self.table.write(Write("children", run.id, as_text(write)))
        twin = self.table.rows[write.id].refusal
        assert (refusal is None) == self.can_end(child), (refusal, self.waits, self.live)
        assert _without_runs(refusal) == _without_runs(twin)
        if refusal:
            del self.waits[write.id], self.coming[-1]
        self.suspend()
        return refusal or "allowed"

    def suspend(self):
        for run in self.live:
            if run.running and not self.keeps_slot(run, self.waits):
                self.move(run, False)


ENDED = {"status": "completed", "at": 1}


def _without_runs(refusal):
    """Of several cycles, either may be named."""
    return refusal and re.sub(r"(lanes|slots): .*?\. ", r"\1 ", refusal)


def test_exactly_the_waits_that_could_never_end_are_refused(db):
    seen = Counter()
    for seed in range(int(os.environ.get("SEEDS", 10))):
        db.execute("delete from live; delete from children")
        model = Model(db, seed)
        for _ in range(70):
            if outcome := model.step():
                seen.update(re.findall(r"allowed|of lanes|of slots|tenant\.", outcome))
                seen["long"] += outcome.count("->") > 2
    assert len(+seen) == 5 and seen["allowed"] > seen["of lanes"], seen


@pytest.mark.parametrize("in_call", [False, True], ids=["lanes", "slots"])
def test_of_two_commits_that_close_a_cycle_together_the_later_is_refused(db, connect, in_call):
    one, other = run_of("one", running=True), run_of("capped", running=True)
    admit(db, one, other)

    def child_in(run):
        return write_of(
            replace(run_of(run.agent), **{} if in_call else {"lane": run.lane}), in_call
        )

    with ThreadPoolExecutor(1) as pool, db.transaction():
        assert ask(db, (one, child_in(other))) == [None]
        later = pool.submit(ask, connect(), (other, child_in(one)))
        wait_until_blocking(db, "the other commit")
        db.execute("commit")
        [refusal] = later.result()
    assert f"cycle of {'slots' if in_call else 'lanes'}: capped (run {other.id})" in refusal


def test_a_ring_that_many_workers_close_at_once_loses_exactly_one_wait(db, connect):
    workers = [connect() for _ in range(6)]
    with ThreadPoolExecutor(len(workers)) as pool:
        for _ in range(10):
            ring = [run_of("wide", running=True) for _ in workers]
            admit(db, *ring)
            behind = [write_of(replace(run_of("wide"), lane=run.lane)) for run in ring]
            waits = zip(ring, behind[1:] + behind[:1], strict=True)
            [refusal] = [it for [it] in pool.map(ask, workers, waits) if it]
            assert all(run.id in refusal for run in ring)


def test_of_one_commits_waits_only_the_one_that_closes_the_cycle_is_refused(db):
    bystander, first, second = (run_of(it, running=True) for it in ("wide", "two", "two"))
    admit(db, bystander, first, second)
    waits = [(run, write_of(run_of("two"), True)) for run in (bystander, first, second)]
    assert [bool(each) for each in ask(db, *waits)] == [False, False, True]


def test_a_slot_that_was_lost_with_its_worker_is_not_kept(db):
    first, second = run_of("two", running=True), run_of("two", running=True)
    admit(db, first, second)
    again = first, write_of(run_of("two"), True)
    assert ask(db, again) == [None]
    db.execute("update live set batch = 2 where run_id = %s", [first.id])
    assert ask(db, (second, write_of(run_of("two"), True))) == [None]
    assert "cycle of slots" in ask(db, again)[0]


def pages_read(db, parent, child):
    """By the second of two such waits, since the first makes the plans."""
    for _ in range(2):
        write = structs.replace(write_of(replace(child, id=run_of("wide").id)), submit="{}")
        query = "explain (analyze, buffers, format json) select write_children(%s, %s)"
        [plan] = scalar(db, query, [[parent.id], [as_text(write)]])
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


def test_the_search_does_not_grow_with_siblings_or_with_other_runs(db):
    def crowd(count):
        """Each busy run has that many children, in one lane or in many, or as many parents."""
        db.execute("delete from live; delete from children")
        asker, in_one, in_many, wanted = (run_of("wide", running=True) for _ in range(4))
        keeper, others = run_of("one", running=True), [run_of("wide") for _ in range(count)]
        admit(db, asker, in_one, in_many, wanted, keeper, *others)
        waits = [(in_one, run_of("wide", "shared")) for _ in range(count)]
        waits += [(in_many, run_of("wide")) for _ in range(count)]
        waits += [(run, replace(run_of("wide"), lane=wanted.lane)) for run in others]
        assert not any(ask(db, *((parent, write_of(child)) for parent, child in waits)))
        assert ask(db, (keeper, write_of(replace(run_of("wide"), lane=in_many.lane), True))) == [
            None
        ]
        pairs = [(in_one, run_of("wide", "shared")), (asker, in_one), (asker, in_many)]
        pairs += [(wanted, in_one), (asker, run_of("one"))]
        return [pages_read(db, *pair) for pair in pairs]

    few, many = crowd(100), crowd(600)
    assert all(more < 1.6 * less for less, more in zip(few, many, strict=True)), (few, many)


def test_the_sandbox_refuses_a_cycle_through_another_family(tmp_path):
    write_files(tmp_path, files())
    box = Sandbox(tmp_path)
    first = box.run("child", do(["signal", "go"], ["try", "agent", "hasty", do(key="b")], key="a"))
    second = box.run(
        "hasty", do(["agent", "child", do(key="a")], ["start", "hasty", {"key": "b"}], key="b")
    )
    assert [each.status for each in second.children] == ["queued"]
    own, other = f"child (run {first.id})", f"hasty (run {second.id})"
    assert f"cycle of lanes: {own} -> {other} -> {own}. " in first.signal("go").output[1]
    assert [each.status for each in (second, *second.children)] == ["completed"] * 3
    direct = box.run("child", do(["agent", "child", do(key="c")], key="c"))
    assert "would close a cycle of lanes" in direct.error
