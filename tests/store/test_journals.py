"""A journal that is damaged, or that grows past its limit."""

import json

import pytest
from support.flows import flow
from support.system import LONG_LEASE, write_files
from support.world import Sent, World

from keylane.operations.control import decide_quarantine, reopen
from keylane.operations.runs import read_results
from keylane.store.database import scalar
from keylane.testing import Sandbox

GROW = """
    def bulky(number: int, context: dict):
        write("bulky", context)
        return "x" * 60_000

    async def flow(run, payload):
        for number in range(25):
            await run.call(bulky, number=number)
"""
SMALL_JOURNALS = {"KEYLANE_MAX_JOURNAL_MB": "1"}


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("world"), LONG_LEASE) as world:
        world.agent("job", "plain")
        world.write(flow("grow", GROW))
        world.start(env=SMALL_JOURNALS)
        yield world


def checkpoint(entry):
    fields = {"version": 1, "worker": 1, "spent": 0, "advancing": False}
    return {"type": "checkpoint", "v": 1, **fields, "entries": [{"at": 1, **entry}]}


def damage(world, sent, row):
    insert = "insert into journal (run_id, body) values (%s, %s)"
    world.db.execute(insert, (sent.run_id, json.dumps(row)))


@pytest.mark.parametrize(
    "row",
    [
        checkpoint({"type": "finished", "step": 3}),
        checkpoint({"type": "asked", "step": 3, "kind": "tool", "name": "t"}),
        checkpoint({"type": "closed", "token": "t", "decision": {"v": 1, "outcome": "expired"}}),
        {"type": "note", "v": 1, "at": 1, "action": "quarantined", "detail": {}},
    ],
)
def test_a_journal_that_cannot_be_folded_is_quarantined_and_can_be_aborted(world, row):
    world.db.execute("insert into paused_agents values ('job', 'ana', 0)")
    bad, other = world.send("job"), world.send("job")
    behind = world.send("job", key=bad.key)
    bad.reaches("queued")
    damage(world, bad, row)
    world.db.execute("delete from paused_agents")

    assert other.result()["status"] == "completed"
    assert "cannot read its record" in bad.reaches("quarantined")["quarantine"][0]
    assert not bad.log()
    decide_quarantine(world.db, bad.run_id, "abort", "ana")
    assert read_results(world.db, [bad.run_id], world.artifacts)[bad.run_id].status == "cancelled"
    assert behind.result()["status"] == "completed"
    assert world.nodes[-1].running


def test_no_run_inherits_the_ledger_of_a_damaged_journal(world):
    first = world.send("job")
    first.result()
    damage(world, first, checkpoint({"type": "finished", "step": 3}))

    again = Sent(world, reopen(world.db, first.run_id, "ana").run_id, first.payload)

    assert "has a damaged journal" in again.reaches("quarantined")["quarantine"][0]
    assert len(first.log()) == 1


def test_a_run_stops_at_the_limit_and_goes_on_when_it_is_raised(world):
    sent = world.send("grow")
    run = sent.reaches("quarantined")
    assert "larger than 1 MiB" in run["quarantine"][0]
    size = "select sum(octet_length(body)) from journal where run_id = %s"
    assert 2**20 < scalar(world.db, size, [sent.run_id]) < 2**20 + 250_000
    assert {effect["state"] for effect in run["effects"]} == {"verified"}

    assert world.nodes[-1].stop() == 0
    world.start()
    world.json("runs", "migrate", sent.run_id)
    assert sent.result()["status"] == "completed"
    assert len(sent.log("bulky")) == 25


@pytest.mark.parametrize("step", ["run.call(bulky, number=0)", "run.file(__file__)"])
def test_the_sandbox_stops_an_endless_run_at_the_same_limit(tmp_path, monkeypatch, step):
    monkeypatch.setenv("KEYLANE_MAX_JOURNAL_MB", "1")
    code = f"""
        def bulky(number: int):
            return "x" * 60_000

        async def flow(run, payload):
            while True:
                await {step}
    """
    write_files(tmp_path, flow("grow", code) | {"tools/acts.py": ""})
    run = Sandbox(tmp_path).run("grow", {"key": "k"})
    assert "larger than 1 MiB" in run.quarantine[0]
