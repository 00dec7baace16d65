"""A call that is withdrawn is never made, and one that is not is made once."""

import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.calls.call import NotMade, Order
from keylane.calls.executor import CallExecutor


@pytest.fixture(scope="module")
def hosted():
    async def make():
        return CallExecutor()

    with asyncio.Runner() as runner:
        executor = runner.run(make())
        yield runner, executor
        executor.close()


@given(plan=st.lists(st.tuples(st.booleans(), st.booleans())), blocked=st.booleans())
def test_only_the_calls_that_were_not_withdrawn_are_made(hosted, plan, blocked):
    runner, executor = hosted
    made, gate = [], threading.Event()

    async def block():
        gate.wait(30)

    async def note(number):
        made.append(number)

    async def play():
        calls, withdrawn = [], []
        blocker = executor.start(Order(block, (), {}), lambda: None)
        if not blocked:
            gate.set()
        for number, (is_async, withdraw) in enumerate(plan):
            order = Order(note if is_async else made.append, (number,), {})
            calls.append(call := executor.start(order, lambda: None))
            if withdraw and call.withdraw():
                withdrawn.append(number)
            assert number in withdrawn or not (blocked and is_async and withdraw)
        gate.set()
        for call in (blocker, *calls, executor.start(Order(note, (-1,), {}), lambda: None)):
            await call.wait()
        assert [n for n, call in enumerate(calls) if isinstance(call.error, NotMade)] == withdrawn
        assert sorted([*made, *withdrawn]) == list(range(-1, len(plan)))

    runner.run(play())


def test_a_call_behind_one_that_blocks_has_not_begun_though_both_came_at_once(hosted):
    runner, executor = hosted
    gates, blocking = [threading.Event(), threading.Event()], threading.Event()

    async def block(gate):
        blocking.set()
        gate.wait(30)

    async def play():
        executor.start(Order(block, (gates[0],), {}), lambda: None)
        blocking.wait(30)
        blocking.clear()
        blocker, behind = (executor.start(Order(block, (gates[1],), {}), bool) for _ in range(2))
        gates[0].set()
        blocking.wait(30)
        withdrawn = behind.withdraw()
        gates[1].set()
        await blocker.wait()
        assert withdrawn

    runner.run(play())
