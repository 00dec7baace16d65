"""Nothing that asyncio hands to a workflow depends on addresses, or on the rest of the process."""

import asyncio
import random
import sys
from textwrap import dedent, indent

import pytest
from support.flows import approve, flow, tokens
from support.system import write_files
from support.waiting import wait_until

from keylane.engine.replay_loop import ReplayLoop
from keylane.engine.step import Step
from keylane.testing import Sandbox

REPLAYS = 6
BEGAN = 1_800_000_000_000_000
# A case is the body of `order`. Its result is a step's argument, which each replay must repeat.
CODE = """
import asyncio
from asyncio import all_tasks, as_completed, wait

def note(value):
    return value

async def same(value):
    return value

def finished(future, value):
    future.set_result(value)
    return future

def results(futures):
    return [future.result() for future in futures]

async def order(run, loop, N=range(12)):
{body}

async def flow(run, payload):
    result = await run.call(note, await order(run, asyncio.get_running_loop()))
    while await run.signal("again"):
        pass
    return result
"""
ANY_ORDER = {
    "gathers": """
        done, _ = await wait([asyncio.gather(run.call(note, n), same(n)) for n in N])
        return results(done)
    """,
    "nested and empty gathers": """
        groups = [asyncio.gather(asyncio.gather(same(n))) if n % 2 else asyncio.gather() for n in N]
        return [groups.index(each) for each in (await wait(groups))[0]]
    """,
    "shields": "return results((await wait([asyncio.shield(same(n)) for n in N]))[0])",
    "the loop's futures": "return results({finished(loop.create_future(), n) for n in N})",
    "pending futures": """
        futures = [loop.create_future() for _ in N]
        return [futures.index(each) for each in (await wait(futures, timeout=1))[1]]
    """,
    "the main task": """
        tasks = [asyncio.current_task(), *(asyncio.create_task(same(n)) for n in N)]
        return [tasks.index(each) for each in set(tasks)]
    """,
    "as_completed over finished gathers and futures": """
        futures = [asyncio.gather(same(n)) for n in N]
        await wait(futures)
        futures += [finished(loop.create_future(), n) for n in N]
        return [await each for each in as_completed(futures)]
    """,
    "a task group's cancels and errors": """
        async def branch(n):
            try:
                await (loop.create_future() if n else asyncio.sleep(0))
            finally:
                raise ValueError(n)

        try:
            async with asyncio.TaskGroup() as group:
                for n in N:
                    group.create_task(branch(n))
        except ExceptionGroup as errors:
            return [str(each) for each in errors.exceptions]
    """,
    "all tasks": """
        tasks = [asyncio.current_task(), *(asyncio.create_task(same(n)) for n in range(70))]
        assert all_tasks() == asyncio.all_tasks(loop) == set(tasks)
        return [tasks.index(each) for each in all_tasks()]
    """,
    "one bare future in a set": """
        futures = {finished(asyncio.Future(), -1), *(asyncio.create_task(same(n)) for n in N)}
        return results((await wait(futures))[0])
    """,
    "the loop's time": """
        times = [loop.time()]
        for n in range(1, 4):
            try:
                async with asyncio.timeout_at(times[0] + n / 10) as limit:
                    await loop.create_future()
            except TimeoutError:
                times += [limit.when(), loop.time()]
        return times
    """,
}
IN_ORDER = {
    "bare futures": "return results((await wait([finished(asyncio.Future(), n) for n in N]))[0])",
    "sets made from a set of bare futures": """
        done, pending = await wait([finished(asyncio.Future(), n) for n in N])
        done, _ = await wait(set() | (done - pending).copy().union(pending))
        return [done.pop().result() for _ in N]
    """,
    "bare tasks": "return results((await wait({asyncio.Task(same(n)) for n in N}))[0])",
    "bare tasks among all tasks": """
        tasks = [asyncio.Task(same(n)) for n in N]
        return await asyncio.gather(*all_tasks() - {asyncio.current_task()})
    """,
    "task names": """
        tasks = [(asyncio.create_task if n % 2 else asyncio.Task)(same(n)) for n in N]
        assert asyncio.create_task(same(0), name="mine").get_name() == "mine"
        assert asyncio.Task(same(0), name="mine").get_name() == "mine"
        await run.call(note, [task.get_name() for task in (asyncio.current_task(), *tasks)])
        return results(sorted(tasks, key=asyncio.Task.get_name))
    """,
    "as_completed over coroutines": """
        return [await each for each in as_completed([asyncio.sleep(1, n) for n in N])]
    """,
    "as_completed over a coroutine given twice": """
        return [await each for each in as_completed([same(n) for n in N] * 2)]
    """,
    "as_completed over bare futures": """
        futures = [asyncio.Future() for _ in N]
        for n in N:
            loop.call_soon(futures[n].set_result, n)
        return [await each for each in as_completed(set(futures))]
    """,
    "async for over as_completed": """
        return [each.result() async for each in as_completed([same(n) for n in N])]
    """,
    "timers that are due together": """
        fired = []
        for n in N:
            loop.call_later(5, fired.append, n)
        await asyncio.sleep(6)
        return fired
    """,
    "queues and locks": """
        queue, event, condition = asyncio.Queue(1), asyncio.Event(), asyncio.Condition()
        lock, semaphore, barrier = asyncio.Lock(), asyncio.Semaphore(3), asyncio.Barrier(13)

        async def branch(n):
            await event.wait()
            async with semaphore, lock:
                await asyncio.sleep(0)
            async with condition:
                await condition.wait()
            await barrier.wait()
            await queue.put(n)

        tasks = [asyncio.create_task(branch(n)) for n in N]
        loop.call_soon(event.set)
        await run.sleep(1)
        async with condition:
            condition.notify_all()
        await run.sleep(1)
        await barrier.wait()
        return [await queue.get() for _ in tasks]
    """,
}
REFUSED = {
    "a set of bare futures": "await wait({asyncio.Future(), asyncio.Future()})",
    "finished bare futures": "list(as_completed([finished(asyncio.Future(), n) for n in N]))",
}


@pytest.fixture
def start(tmp_path):
    def start(body):
        agent = "{name: flow, description: A test., type: workflow, workflow: main.flow}"
        code = CODE.format(body=indent(dedent(body), "    "))
        write_files(tmp_path, {"agents/flow.yaml": agent, "workflows/main.py": code})
        return Sandbox(tmp_path).run("flow")

    return start


def replayed(run):
    """Its output, after replays that each find other free addresses and other live tasks."""
    chance, kept = random.Random(0), []

    async def litter():
        for _ in range(300):
            gathered = asyncio.gather(asyncio.sleep(0))
            made = [asyncio.Future(), gathered, asyncio.create_task(asyncio.sleep(0))]
            kept.extend(each for each in made if chance.random() < 0.3)
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})

    for left in reversed(range(REPLAYS)):
        assert run.status == "waiting", run
        asyncio.run(litter())
        run.signal("again", left)
    assert run.status == "completed", run
    return run.output


@pytest.mark.parametrize("case", ANY_ORDER)
def test_every_replay_sees_one_order(start, case):
    assert len(replayed(start(ANY_ORDER[case]))) > 1


def test_timers_keep_their_order_if_the_worker_stalls_between_them(start, monkeypatch):
    pause = Step.pause

    async def stalling(step, token, kind, until):
        if step.state.asked.step == 8 and step.state.wait:
            step.host._environment.memory.skip_to(until + 500_000)
        await pause(step, token, kind, until)

    monkeypatch.setattr(Step, "pause", stalling)
    body = IN_ORDER["timers that are due together"].replace("(5,", "(5 + n / 100,")
    assert replayed(start(body)) == list(range(12))


@pytest.mark.parametrize("case", IN_ORDER)
def test_every_replay_sees_the_order_given(start, case):
    if case.startswith("async for") and sys.version_info < (3, 13):
        pytest.skip("as_completed has it from Python 3.13")
    assert replayed(start(IN_ORDER[case])) == list(range(12))


@pytest.mark.parametrize("case", REFUSED)
def test_an_order_that_cannot_be_repeated_is_refused(start, case):
    run = start(REFUSED[case])
    assert (run.status, run.steps) == ("failed", [])
    assert "by address" in run.error and "loop.create_future()" in run.error


def on_a_replay_loop(code):
    loop = ReplayLoop(BEGAN, None)
    main = loop.create_task(code)
    loop.drain()
    loop.unwind()
    return main.result()


@pytest.mark.parametrize("kind", [list, set, dict.fromkeys, iter])
def test_tasks_keep_the_hashes_and_orders_that_stored_runs_saw(kind):
    hashes = [hash((BEGAN, n)) for n in range(1, 21)]

    class Stored(int):
        __hash__ = int.__int__

    async def code():
        hash(asyncio.gather())
        asyncio.Task(asyncio.sleep(0))
        tasks = [asyncio.create_task(asyncio.sleep(0, each)) for each in hashes]
        assert [hash(task) for task in tasks] == hashes
        done, _ = await asyncio.wait(kind(tasks))
        completed = [await each for each in asyncio.as_completed(kind(tasks))]
        return [task.result() for task in done], completed

    order = list(set(iter(set(kind(map(Stored, hashes))))))
    assert on_a_replay_loop(code()) == (order, order)


def test_a_bare_task_is_unwound_with_the_rest():
    async def code():
        return asyncio.Task(asyncio.Event().wait())

    assert on_a_replay_loop(code()).cancelled()


def test_other_loops_are_as_they_were():
    async def code():
        group, bare = asyncio.gather(asyncio.sleep(0)), {asyncio.Future(), asyncio.Future()}
        assert hash(group) == object.__hash__(group) and len(asyncio.all_tasks()) == 2
        done, pending = await asyncio.wait({group, *bare}, return_when=asyncio.FIRST_COMPLETED)
        assert (type(done), type(pending), done, pending) == (set, set, {group}, bare)
        naps = {asyncio.sleep(0, n) for n in range(3)}
        assert {await each for each in asyncio.as_completed(naps)} == {0, 1, 2}

    asyncio.run(code())
    with pytest.raises(RuntimeError, match="no running event loop"):
        asyncio.all_tasks()


GROUPS = """
    from asyncio import all_tasks

    def note(value):
        return value

    async def flow(run, payload):
        groups = [asyncio.gather(run.call(note, n), run.call(note, -n)) for n in range(8)]
        names = [task.get_name() for task in all_tasks()]
        done, _ = await asyncio.wait(groups)
        await run.call(note, [names, [group.result() for group in done]])
        await run.approval("Go?")
        return all_tasks.__module__
"""


def test_a_wait_over_gathers_resumes_on_another_node(fresh_world):
    world = fresh_world
    world.write(flow("groups", GROUPS))
    node = world.start("router", "scheduler", "worker")
    sent = world.send("groups")
    tokens(sent)
    node.stop()
    world.start("router", "scheduler", "worker")
    approve(world, sent)
    ended = ("completed", "failed", "quarantined")
    assert wait_until(lambda: (now := sent.show()["status"]) in ended and now) == "completed"
    assert sent.result()["output"].startswith("keylane")  # patched before the project's import
