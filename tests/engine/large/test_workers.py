"""Large runs on real workers: each wake goes to the worker that has the run in memory."""

import pytest
from support.flows import flow, signal
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World

from keylane.operations import control

COUNT = 64
CODE = """
    from tools.script import log

    async def flow(run, payload):
        log("replay", payload)
        try:
            return await asyncio.gather(*(run.signal(str(n)) for n in range(payload["count"])))
        except asyncio.CancelledError:
            await run.call(write, "undo")
            raise
"""


@pytest.fixture(scope="module")
def pair(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("large"), LONG_LEASE) as world:
        world.write(flow("plain", CODE) | flow("in-turn", CODE, tenant={"key": "key"}))
        for roles in (["worker"], ["worker"], ["router", "scheduler"]):
            world.start(*roles, wait=False)
        for node in world.nodes:
            node.wait_ready()
        yield world


def waits_for(world, sent, count):
    query = """
        select keeper from live where run_id = %s and state = 'waiting'
            and (select count(*) from waits where waiter = live.run_id and taken is null) = %s
    """
    return wait_until(lambda: world.db.execute(query, [sent.run_id, count]).fetchall())[0][0]


def rest(world, agent, wakes):
    sent = world.send(agent, count=COUNT)
    keeper = waits_for(world, sent, COUNT)
    for number in range(wakes):
        signal(world, sent, str(number), b"%d" % number)
        keeper = waits_for(world, sent, COUNT - number - 1)
    assert keeper
    return sent


def finish(world, sent, first):
    for number in range(first, COUNT):
        signal(world, sent, str(number), b"%d" % number)
    assert sent.result()["output"] == list(range(COUNT))


@pytest.mark.parametrize("agent", ["plain", "in-turn"])
def test_a_large_run_is_not_replayed_at_each_wake(pair, agent):
    sent = rest(pair, agent, 12)
    finish(pair, sent, 12)
    assert 2 <= len(sent.log("replay")) <= 4  # a busy machine may keep its worker from one


def test_a_resting_run_is_cancelled_through_its_handlers(pair):
    sent = rest(pair, "plain", 2)
    control.cancel(pair.db, sent.run_id, "ana")
    assert (sent.result()["status"], len(sent.log("undo"))) == ("cancelled", 1)


def test_another_worker_goes_on_when_the_keeper_is_killed(pair):
    sent = rest(pair, "plain", 2)
    [keeper] = (it for it in pair.nodes[:2] if it.worker_pid == sent.log("replay")[-1]["pid"])
    keeper.kill()
    finish(pair, sent, 2)
    assert len({each["pid"] for each in sent.log("replay")[1:]}) == 2
