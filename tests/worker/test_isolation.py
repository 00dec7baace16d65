"""`isolation: process`: even the first crash is one run's alone, and a sync call can be stopped."""

import psutil
import pytest
from support.flows import flow
from support.waiting import wait_until
from support.world import World, most_at_once
from worker.poison import add_agents, beside_innocents, is_gone, tracebacks

from keylane.operations import control

ISOLATED = {"isolation": "process"}
EVERY_KIND_OF_CALL = """
    import functools, logging, os, threading
    from decimal import Decimal
    from pydantic import BaseModel
    import lifespan

    class Quote(BaseModel):
        price: Decimal

    class Shop:
        def __init__(self):
            self.lock, self.pid = threading.Lock(), os.getpid()

        def where(self):
            kind = os.environ["KEYLANE_PROCESS"]
            return self.pid == os.getpid() == lifespan.entered_in and kind == "tool"

    class Declined(Exception):
        def __init__(self, card, code):
            super().__init__(f"{card}: {code}")

    shop, shops = Shop(), {"us": Shop()}

    async def double(quote: Quote, context) -> Quote:
        logging.info("doubling")
        progress("quotes", 1)
        context["doubled"] = {Decimal(2)}
        return Quote(price=quote.price * 2)

    def decline():
        raise Declined("visa", 51)

    def use(lock):
        pass

    def unsendable():
        return threading.Lock()

    async def flow(run, payload):
        seen = [
            await run.call(os.getpid) != os.getpid(),
            await run.call(double, Quote(price=Decimal("1.10"))) == Quote(price=Decimal("2.20")),
            run.context["doubled"] == {Decimal(2)},
            await run.call(shop.where) and await run.call(shops["us"].where),
            await run.call(lambda: shop.where() and payload["id"]) == payload["id"],
        ]
        for failing in (decline, functools.partial(use, threading.Lock()), unsendable):
            try:
                await run.call(failing)
            except StepFailed as failure:
                seen.append(str(failure))
        return seen
"""
LIFESPAN = """
    import os

    async def lifespan():
        global entered_in
        entered_in = os.getpid()
        yield
"""


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("alone"), {"KEYLANE_MAX_PROCESSES": 3}) as world:
        tools = (
            "segfaults",
            "matches_briefly",
            "pays_and_dies",
            "shells_out",
            "spins",
            "leaves_a_bomb",
        )
        add_agents(world, *tools, **ISOLATED)
        for tool in ("plain", "hasty_sync", "reconciled", "verified"):
            world.agent(tool.replace("_", "-"), tool, **ISOLATED)
        world.write(flow("every", EVERY_KIND_OF_CALL, **ISOLATED) | {"lifespan.py": LIFESPAN})
        node = world.start()
        worker = node.worker_pid
        yield world
        assert node.pids_of("service") == [worker]
        processes = node.processes
        assert node.stop() == 0
        assert psutil.wait_procs(processes[1:], timeout=30)[1] == []


def test_the_first_segfault_is_its_own_runs_alone(world):
    with beside_innocents(world, ["sync", "async", "plain"]):
        culprit = world.send("segfaults")
        assert "its process was ended by SIGSEGV" in culprit.result()["error"]
    assert "ctypes.string_at(0)" in tracebacks(culprit)
    assert "about to read address 0" in world.cli("runs", "logs", culprit.run_id).stdout
    assert world.nodes[0].metrics().value("keylane_lost_processes_total", process="tool") == 1


def test_a_write_whose_process_is_killed_is_unknown(world):
    with beside_innocents(world):
        culprit = world.send("pays-and-dies")
        culprit.judged("uncertain_effect")
    culprit.reaches("waiting")
    assert "SIGKILL" in world.cli("effects", "list", "--json").stdout and len(culprit.log()) == 1


@pytest.mark.parametrize("agent", ["matches-briefly", "spins"])
def test_a_timeout_stops_a_call_whatever_it_holds(world, agent):
    with beside_innocents(world):
        culprit = world.send(agent)
        assert "it took longer than" in culprit.result()["error"]
    for call in culprit.log():
        wait_until(lambda call=call: is_gone(call["pid"]))


def test_a_cancel_stops_a_sync_write_and_the_programs_that_it_started(world):
    sent = world.send("shells-out").started()
    control.cancel(world.db, sent.run_id, "ana")
    assert sent.result()["status"] == "cancelled"
    assert is_gone(sent.log()[0]["pid"]) and sent.show()["effects"][0]["state"] == "unknown"
    wait_until(lambda: all(map(is_gone, sent.log()[0]["children"])))


def test_a_thread_that_a_call_leaves_behind_crashes_no_other_call(world):
    culprit = world.send("leaves-a-bomb")
    assert culprit.result()["status"] == "completed"
    with beside_innocents(world, ["plain"]):
        wait_until(lambda: is_gone(culprit.open().log()[0]["pid"]))


def test_a_call_that_waits_for_a_process_has_made_no_attempt(world):
    holders = [world.send("plain", "gate").started() for _ in range(3)]
    waiting, cancelled = world.send("hasty-sync"), world.send("plain")
    for sent in (waiting, cancelled):
        sent.judged("working")
        assert [effect for effect in sent.show()["effects"] if effect["state"] != "none"] == []
    control.cancel(world.db, cancelled.run_id, "ana")
    assert cancelled.result()["status"] == "cancelled" and cancelled.log() == []

    for sent in holders:
        sent.open()
    assert waiting.result()["status"] == "completed"
    assert most_at_once([*holders, waiting]) == 3


@pytest.mark.parametrize(
    ("agent", "script", "payload", "ending"),
    [
        ("plain", ["transient", "ok"], {"retry_after": 0.1}, "done"),
        ("plain", ["permanent"], {}, "script.plain failed: PermanentError: no such account"),
        ("plain", ["stop"], {}, "stopped by the tool"),
        ("plain", ["exit"], {}, "script.plain failed: RuntimeError: it raised SystemExit(3)"),
        ("reconciled", ["raise"], {"destination": "happened"}, "found"),
        ("verified", ["ok"], {"arrives": True}, "done"),
        ("verified", ["ok"], {"arrives": False}, "script.verified failed: its verify function"),
    ],
)
def test_a_call_ends_as_it_would_in_the_worker(world, agent, script, payload, ending):
    sent = world.send(agent, *script, **payload)
    result = sent.result()
    assert (result["error"] or result["output"]).startswith(ending)
    calls = sent.log() + sent.log("reconcile")
    assert world.nodes[0].worker_pid not in {call["pid"] for call in calls}


def test_values_objects_logs_and_errors_cross_between_the_processes(world):
    sent = world.send("every")
    *held, declined, refused, unstored = sent.result()["output"]
    assert held == [True] * 5
    assert "Declined: visa: 51" in declined and 'raise Declined("visa", 51)' in tracebacks(sent)
    assert "was not called" in refused and "cannot be stored" in unstored
    assert [effect["state"] for effect in sent.show()["effects"][-3:]] == [
        "unknown",
        "none",
        "verified",
    ]
    assert "doubling" in world.cli("runs", "logs", sent.run_id).stdout
    wait_until(lambda: "quotes" in {each["milestone"] for each in sent.receipts("progress")})
