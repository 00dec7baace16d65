"""A run that rests in a worker's memory does what a replay would, at a cost that does not grow."""

import random
import sys
from collections import Counter
from itertools import product

import pytest
from engine.large.keeping import Clock, Worker, admit, decide, end_child, open_children
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.system import write_files

from keylane.engine import execution as executions
from keylane.journal.changes import End
from keylane.journal.record import Record
from keylane.testing import Sandbox
from keylane.worker import resting

LATE = 20_000 * 10**6  # a worker comes so long after a wait was decided
CODE = """
    import asyncio
    from keylane import Rejected, StepFailed, WaitTimeout, tool

    calls = []

    @tool(idempotent=True, settle=0)
    async def act(what):
        calls.append(what)
        return what

    async def move(run, kind, name, seconds):
        try:
            match kind:
                case "signal":
                    return await run.signal(name, timeout=seconds)
                case "approval":
                    return (await run.approval(name, timeout=seconds))["by"]
                case "timed":
                    return await asyncio.wait_for(run.signal(name, timeout=10**6), seconds)
                case "child":
                    return await run.agent("fan", {"name": name})
                case "timed child":
                    return await asyncio.wait_for(run.agent("fan", {"name": name}), seconds)
                case "sleep":
                    return await run.sleep(seconds)
                case "call":
                    return await run.call(act, name)
        except (Rejected, StepFailed, WaitTimeout, TimeoutError) as error:
            return type(error).__name__

    async def story(run, payload):
        room = asyncio.Semaphore(payload["room"])

        async def branch(number, moves):
            async with room:
                try:
                    return [await move(run, *each) for each in moves]
                except asyncio.CancelledError:
                    if payload["undoes"]:
                        await run.call(act, f"undo {number}")
                    raise

        if payload["file"]:
            await run.file(payload["file"])
        return await asyncio.gather(*(branch(*it) for it in enumerate(payload["branches"])))

    async def fan(run, payload):
        room = asyncio.Semaphore(payload["room"])

        async def one(number):
            async with room:
                return await move(run, payload["kind"], str(number), 10**5 + 10 * number)

        return await asyncio.gather(*map(one, range(payload["count"])))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    agent = "{{name: {0}, description: x, type: workflow, workflow: main.{0}, timeout: 600}}"
    agents = {f"agents/{name}.yaml": agent.format(name) for name in ("story", "fan")}
    write_files(folder := tmp_path_factory.mktemp("resting"), agents | {"workflows/main.py": CODE})
    return folder


def plot(seed, file):
    chance = random.Random(seed)
    kinds = "signal", "approval", "timed", "sleep", "call", "child", "child", "timed child"
    branches = [
        [
            (chance.choice(kinds), f"{branch}.{move}", 1000 * chance.randint(1, 90) + 10 * branch)
            for move in range(chance.randint(1, 3))
        ]
        for branch in range(chance.choice((3, 14, 20)))
    ]
    room, undoes = chance.choice((2, 99, 99)), chance.random() < 0.5
    return {"branches": branches, "room": room, "undoes": undoes, "file": seed % 3 == 0 and file}


def state_of(record):
    """Less a cache, and what is brought up to date at the next wake."""
    later = "_payload", "version", "spent", "advancing", "_checkpoint_at"
    return {name: value for name, value in vars(record).items() if name not in later}


def play(project, seed, file, keeps):
    """All that can be seen of the run after each wake."""
    box, chance = Sandbox(project), random.Random(seed)
    memory, calls = box.memory, box.agents["story"].workflow.__globals__["calls"]
    clock, seen, closed, raced = Clock(memory), [], 0, False
    calls.clear()
    file.write_text("as it was")
    workers = [Worker(box, "story", number, keeps) for number in (1, 2)]
    run_id = admit(box, "story", plot(seed, str(file)))
    while True:
        worker = workers[chance.random() < 0.1]
        move = worker.execute(run_id)
        record = Record(memory.rows(run_id))
        waits = sorted(memory.undecided(run_id), key=lambda it: (it.name, it.detail))
        sent = Counter((it["kind"], it.get("status"), it.get("state")) for it in memory.receipts)
        # Waits that end in one wake may do so in any order, which decides when progress is told.
        before, closed = closed, len(record.waits) - len(record.open_waits())
        if raced := raced or closed > before + 1:
            del sent["status", "running", None]
        children = open_children(memory, run_id)
        opened = [(it.name, it.detail) for it in waits], sorted(children)
        seen.append((sorted(calls), opened, len(record.outcomes), record.spent // 10**6, sent))
        if type(move) is End:
            break
        if move.quarantine:
            seen.append(record.quarantine)
            memory.note(run_id, "migrate", by="ana")
            continue
        assert bool(move.keeper) == worker.execution.resting
        if move.keeper:
            assert state_of(worker.execution.record) == state_of(record)
        due = move.due or clock.at
        seen.append(due // 10**6 - record.started_at // 10**6)
        clock.pass_by(clock.at)
        match chance.choices(range(8), (60, 10, 15, 5, 3, 3, 2, 2))[0]:
            case 0 | 1 as many if children and chance.random() < 0.5:
                for name in chance.sample(sorted(children), min(len(children), 1 + 4 * many)):
                    end_child(memory, children[name], chance.choice(("completed", "failed")), name)
                if chance.random() < 0.1:
                    clock.pass_by(due + LATE)
            case 0 | 1 as many if waits:
                for wait in chance.sample(waits, min(len(waits), 1 + 4 * many)):
                    verdicts = (
                        ["approved", "rejected"] if wait.kind == "approval" else ["signalled"]
                    )
                    decide(memory, wait, chance.choice(verdicts), wait.name)
                if chance.random() < 0.1:
                    clock.pass_by(due + LATE)
            case 3:
                pass  # a notification that is about nothing
            case 4:
                worker.forget()
            case 5:
                file.write_text(str(chance.random()))
            case 6:
                memory.note(run_id, "cancel", by="ana", force=chance.random() < 0.3)
            case 7:
                memory.note(run_id, "migrate", by="ana")
            case _:
                clock.pass_by(due)
    for worker in workers:
        worker.forget()
    output = bytes(record.ended.output.json)
    return [*seen, (move.status, move.error, output)]


@settings(max_examples=settings().max_examples // 5, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_a_resting_run_does_what_a_replayed_one_does(project, seed):
    file = project.parent / "relied-on"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executions, "MIN_RESTING_STEPS", 1)
        found = play(project, seed, file, keeps=True)
        patch.setattr(executions, "FEW_STEPS", 10**6)  # each step reads its own wait
        assert found == play(project, seed, file, keeps=False)


def fan_out(box, kind, count, room):
    """Its waits end one at a time, each at a wake of its own."""
    memory, worker = box.memory, Worker(box, "fan")
    clock, run_id = Clock(memory), admit(box, "fan", {"kind": kind, "count": count, "room": room})
    while type(move := worker.execute(run_id)) is not End:
        yield worker, run_id
        if kind == "sleep":
            clock.pass_by(move.due)
        elif kind == "child":
            name, submit = next(iter(open_children(memory, run_id).items()))
            end_child(memory, submit, "completed", int(name))
        else:
            wait = memory.undecided(run_id)[0]
            decide(memory, wait, "signalled", int(wait.name))
    assert move.status == "completed"
    output = bytes(Record(memory.rows(run_id)).ended.output.json).decode()
    assert output == f"[{','.join('null' if kind == 'sleep' else str(n) for n in range(count))}]"


def cost(project, *shape):
    """The lines of the engine that are executed, and the rows that are read."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    def enter(frame, *_):
        name = frame.f_code.co_filename
        return count if "/keylane/engine/" in name or "/keylane/journal/" in name else None

    box, earlier = Sandbox(project), sys.gettrace()
    sys.settrace(enter)
    try:
        *_, (worker, _) = fan_out(box, *shape)
    finally:
        sys.settrace(earlier)
    return lines, worker.rows_read


@pytest.mark.parametrize(
    ("kind", "room"),
    [*product(("signal", "child"), (999, 12, 1)), ("timed", 999), ("sleep", 999)],
)
def test_five_times_the_waits_cost_five_times_as_much(project, monkeypatch, kind, room):
    monkeypatch.setattr(executions, "MIN_RESTING_STEPS", 1)
    for few, many in zip(
        cost(project, kind, 40, room), cost(project, kind, 200, room), strict=True
    ):
        assert many <= 5.4 * few


@pytest.mark.parametrize(
    "action", ["cancel", "migrate", "replan", "recover", "restored", "rejected"]
)
def test_only_the_note_of_a_decision_lets_it_go_on(project, action):
    box = Sandbox(project)
    worker = Worker(box, "fan")
    run_id = admit(box, "fan", {"kind": "signal", "count": 64, "room": 64})
    worker.execute(run_id)
    assert worker.execute(run_id).keeper
    box.memory.note(run_id, action, by="ana")
    worker.execute(run_id)
    assert worker.continued == (action == "rejected")
    worker.forget()


def test_a_small_run_does_not_rest(project):
    *_, (worker, _) = fan_out(Sandbox(project), "signal", 10, 10)
    assert (worker.continued, len(worker.resting)) == (0, 0)


@pytest.mark.parametrize("bound", ["MAX_RUNS", "MAX_BYTES"])
def test_the_run_that_is_quickest_to_replay_makes_room(project, monkeypatch, bound):
    box = Sandbox(project)
    worker, kept = Worker(box, "fan"), {}
    monkeypatch.setattr(resting, bound, {"MAX_RUNS": 2, "MAX_BYTES": 1_600_000}[bound])
    for count in (90, 70, 80):
        run_id = admit(box, "fan", {"kind": "signal", "count": count, "room": count})
        worker.execute(run_id)
        worker.execute(run_id)
        kept[count] = worker.execution
    assert {count for count, it in kept.items() if it.resting} == {80, 90}
    assert not kept[70].steps
    with monkeypatch.context() as later:
        later.setattr(worker.resting, "clear", lambda: worker.resting.expire(worker.now() + 10**9))
        worker.forget()
    assert not any(it.resting for it in kept.values())
