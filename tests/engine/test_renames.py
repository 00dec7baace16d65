"""`renamed_from`: one agent under two names, through a rolling deploy, a rollback and a chain."""

import json
import shutil

import pytest
from router.test_sharing import router
from support.provider import Provider, says
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World, most_at_once

from keylane.clock import to_datetime
from keylane.operations.agents import list_agents, list_deployments, list_lanes, set_paused
from keylane.operations.bulk.previews import dry_run
from keylane.operations.control import list_quarantined, retry
from keylane.operations.finding.filters import RunFilter
from keylane.operations.queries import rows_of
from keylane.operations.recipients import recipients
from keylane.operations.runs import list_runs, resolve_ids
from keylane.operations.sessions import list_sessions
from keylane.operations.waits import signal
from keylane.store.migrate import migrate
from keylane.store.sql import SQL

FLOW = """
    async def flow(run, payload):
        before = str(run.uuid())
        await run.call(echo, [before, run.context["agent_name"]])
        return await run.signal("go")

    def echo(value: list):
        return value
"""


@pytest.fixture
def world(services, tmp_path):
    with Provider() as provider, World(services, tmp_path, LONG_LEASE | provider.env) as world:
        provider.script("chat", lambda request: says(str(len(request.messages))))
        yield world


def version(world, suffix, renamed_from=None, **fields):
    """A project whose agents are `ship`, `flow` and `chat`, each with this suffix."""
    folder = world.folder / f"project{suffix}-{len(list(world.folder.glob('project*')))}"
    shutil.copytree(world.directory, folder)
    agents = {
        "ship": {"type": "tool", "tool_name": "script.idempotent", "max_concurrent_runs": 2},
        "flow": {"type": "workflow", "workflow": "main.flow"},
        "chat": {"model": "scripted/chat", "session": {"key": "input.key"}},
    }
    files = {
        "workflows/main.py": FLOW,
        f"middleware/flow{suffix}.py": "def before(content):\n    return content\n",
    }
    for name, own in agents.items():
        spec = {"name": name + suffix, "description": name, "concurrency": {"key": "key"}}
        if renamed_from is not None:
            spec["renamed_from"] = name + renamed_from
        files[f"agents/{name}.yaml"] = json.dumps(spec | own | fields)
    world.write(files, folder)
    return folder


def agents(world):
    return {agent.agent_name: agent for agent in list_agents(world.db)}


@pytest.mark.outage
def test_a_rolling_rename_and_its_rollback_keep_keys_ids_cap_and_pause(world):
    old, new = version(world, ""), version(world, "-2", renamed_from="")
    world.start("scheduler", "worker", "health", directory=old)
    with router(world, old):
        holder, other = (world.send("ship", "gate", key=key).started() for key in "kl")
        queued = world.send("ship", key="k")
        once = world.sender.send("ship", b'{"id": "once", "key": "m"}', "an id")
        queued.show()
        wait_until(lambda: resolve_ids(world.db, [once]))

    newer = world.start("worker", "api", directory=new)
    with router(world, new):
        behind, capped = world.send("ship-2", key="k"), world.send("ship", key="n")
        again = world.sender.send("ship-2", b'{"id": "once", "key": "m"}', "an id")
        assert wait_until(lambda: resolve_ids(world.db, [again])) == {again: once}
        assert behind.show()["behind"] == holder.run_id
        assert capped.show()["agent_name"] == "ship-2"

        ship = agents(world)["ship-2"]
        assert "ship" not in agents(world)
        assert (ship.other_names, ship.running, ship.queued) == (["ship"], 2, 4)
        of_key = [run.run_id for run in list_runs(world.db, agent="ship-2", key="k")]
        assert set(of_key) == {holder.run_id, queued.run_id, behind.run_id}
        assert list_lanes(world.db, agent="ship-2")[0].waiting == 2
        assert list_deployments(world.db)[0].renamed["ship"] == "ship-2"
        newest = [run.run_id for run in list_runs(world.db, agent="ship", limit=3)]
        assert newest == [capped.run_id, behind.run_id, once]
        assert len(list_runs(world.db, key="k")) == 3
        assert "ship" in recipients(world.db).current

        listed = json.loads(newer.get("/api/v1/agents", world.token)[1])["items"]
        assert [each["other_names"] for each in listed] == [["chat"], ["flow"], ["ship"]]
        assert "also named ship" in newer.get("/", world.token)[1]
        assert "ship-2 was renamed from ship" in newer.get("/deployments", world.token)[1]
        assert '["ship"]' in world.cli("agents", "list").stdout
        wait_until(lambda: newer.metrics().value("keylane_slots_used", agent="ship-2") == 2)

        holder.open(), other.open()
        runs = [holder, other, queued, behind, capped]
        assert [run.result()["status"] for run in runs] == ["completed"] * 5
        assert (most_at_once(runs), most_at_once([holder, queued, behind])) == (2, 1)
        assert queued.log()[0]["node"] == newer.address
        assert queued.judged("unverified")["workflow_id"] == queued.result()["agent_name"] == "ship"

        failed = world.send("ship-2", "permanent", "ok")
        assert failed.result()["status"] == "failed"
        retriable = dry_run(world.db, RunFilter(agent="ship", status="failed"), "retry")
        assert retriable.applies == 1
        [listed] = list_runs(world.db, agent="ship", failed_since=to_datetime(1))
        assert listed.run_id == failed.run_id
        set_paused(world.db, "ship", True, "test")
        paused = world.send("ship-2", key="k")
        paused.show()
        world.send("chat-2").result()  # so the worker has claimed since
        assert agents(world)["ship-2"].paused
        assert not paused.log()

    # The old worker began before the new name was known.
    assert newer.stop() == 0
    with router(world, old):
        last = world.send("ship-2", key="k")
        assert (last.show()["agent_name"], last.show()["behind"]) == ("ship", paused.run_id)
        retry(world.db, failed.run_id, "test")
        set_paused(world.db, "ship-2", False, "test")
        assert [run.result()["status"] for run in (paused, last)] == ["completed"] * 2
        failed.started(2)


def test_started_runs_and_sessions_follow_a_chain_of_renames(world):
    def said(agent):
        return world.send(agent, key="k").result()["output"]

    node = world.start("router", "scheduler", "worker", directory=version(world, ""))
    waiting = world.send("flow", key="k")
    waiting.reaches("waiting")
    assert said("chat") == "1"
    assert node.stop() == 0

    node = world.start("router", "scheduler", "worker", directory=version(world, "-2", ""))
    assert said("chat-2") == "3"
    assert node.stop() == 0

    # This project does not say what the first name was. The next one says nothing of any.
    node = world.start("router", "scheduler", "worker", directory=version(world, "-3", "-2"))
    assert node.stop() == 0
    node = world.start("router", "scheduler", "worker", directory=version(world, "-3"))
    assert said("chat-3") == "5"
    assert [(s.agent_name, s.runs) for s in list_sessions(world.db, "chat")] == [("chat-3", 3)]
    assert world.send("flow-3", key="k").show()["behind"] == waiting.run_id
    filters = {"kinds": ["signal"], "owners": None, "after": None, "limit": 2}
    [wait] = rows_of(world.db, "list_waits", agent="flow-3", runs=None, tokens=None, **filters)
    assert wait.run_id == waiting.run_id
    signal(world.db, world.artifacts, waiting.run_id, "go", b'"done"', "test")
    assert waiting.result()["output"] == "done"

    reused = version(world, "-3")
    agent = {"name": "chat", "description": "Another", "model": "scripted/chat"}
    world.write({"agents/another.yaml": json.dumps(agent)}, reused)
    for refused in [world.start(r, directory=reused, wait=False) for r in ("worker", "router")]:
        assert refused.wait() != 0
        assert "chat and chat-3 are names of one agent" in refused.log


def test_a_rename_that_only_a_router_got_leaves_no_run_behind(world):
    world.start("scheduler", "worker", directory=version(world, ""))
    with router(world, version(world, "-2", renamed_from="")):
        result = world.send("ship-2").result()
    assert (result["agent_name"], result["status"]) == ("ship-2", "completed")


def test_a_worker_of_the_release_is_given_no_run_of_another_name(world):
    def claimed():
        query = "select ids from workers w, claim(w, 10, true)"
        return world.db.execute(query).fetchone()[0]

    migrate(world.settings)
    world.db.execute("""
        insert into deployments (id, introduced_at) values ('old', 0);
        insert into deployed_agents values ('old', 'a', 5, '');
        insert into workers (deployment, name, renewed_at, expires_at) values ('old', 'w', 0, 0);
        insert into live (run_id, agent, lane, seq, state, created_at, due)
        values ('1', 'a', '1', 0, 'ready', 0, 0), ('2', 'b', '2', 0, 'ready', 0, 0);
    """)
    world.db.execute(SQL["record_renames"], {"originals": '{"a": "a", "b": "a"}'})
    assert claimed() == ["1"]
    world.db.execute("insert into workers_following_renames select id from workers")
    assert not world.db.execute("select quarantine_removed('{b}')").fetchall()
    world.db.execute("delete from workers_following_renames")
    assert world.db.execute("select quarantine_removed('{b}')").fetchall() == [("2",)]
    assert [run.run_id for run in list_quarantined(world.db, agent="a")] == ["2"]
