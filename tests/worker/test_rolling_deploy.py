"""Every process is replaced, one at a time, while runs are in the middle of their calls."""

import itertools
import shutil
import threading
from collections import defaultdict

from support.flows import flow
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World

from keylane.operations import waits

CODE = """
    import time

    async def flow(run, payload):
        await run.call(work, "first")
        await run.sleep(0.02)
        await run.call(work, "second")

    def work(what: str, context):
        write(what, context)
        time.sleep(0.05)
        write(what + " done", context)
"""
CALLS = ("first", "first done", "second", "second done")
ROLES = ("router", "scheduler", "worker")


def test_keys_stay_held_and_no_effect_becomes_unknown(services, tmp_path):
    with World(services, tmp_path, LONG_LEASE) as world:
        world.write(flow("busy", CODE))
        shutil.copytree(world.directory, second := tmp_path / "second")
        world.write(flow("busy", CODE.replace("0.05", "0.06")), second)
        old = [world.start(*ROLES, wait=False) for _ in range(2)]
        for node in old:
            node.wait_ready()
        sent, enough = [], threading.Event()

        def load():
            for number in itertools.count():
                sent.append(world.send("busy", key=number % 12))
                if enough.wait(0.03):
                    return

        def working(node):
            return any(c["node"] == node.address for each in sent[::-1] for c in each.log("second"))

        (sender := threading.Thread(target=load)).start()
        try:
            for node in old:
                wait_until(lambda node=node: working(node), what="work on the old deployment")
            for node in old:
                new = world.start(*ROLES, directory=second)
                assert node.stop() == 0
                wait_until(lambda new=new: working(new), what="work on the new deployment")
        finally:
            enough.set()
            sender.join()

        results = world.results(len(sent))
        assert sorted(r["run_id"] for r in results) == sorted(each.run_id for each in sent)
        assert {result["status"] for result in results} == {"completed"}
        assert waits.list_effects(world.db) == []
        lanes = defaultdict(list)
        for each in sent:
            assert [len(each.log(what)) for what in CALLS] == [1, 1, 1, 1]
            lanes[each.key].append([each.log(what)[0]["at"] for what in CALLS])
        for lane in lanes.values():
            times = [at for run in sorted(lane) for at in run]
            assert times == sorted(times)
