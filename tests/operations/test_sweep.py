"""What retention deletes from PostgreSQL and the artifact store, and what it must leave."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import wait_until, wait_until_blocking

from keylane.operations import agents, control, waits
from keylane.operations.retention import prune_deployments
from keylane.project.loader import load_project
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL
from keylane.worker.lease import register

DAY = 86400 * 10**6
NO_API = "router", "scheduler", "worker"
BRIEF = {"KEYLANE_RETENTION_DAYS": 1 / 86400}


def kept(world):
    return {run_id for (run_id,) in world.db.execute("select run_id from runs")}


def test_no_artifact_outlives_its_run(fresh_world):
    world = fresh_world
    world.agent("plain", "plain")
    world.start(*NO_API, env=BRIEF)
    sent, other = (world.send("plain", "gate").started() for _ in range(2))
    for each in (sent, other):
        large = json.dumps("x" * 100_000).encode()
        assert not waits.signal(world.db, world.artifacts, each.run_id, "go", large, "ana").awaited
    world.artifacts.put_bytes(sent.run_id, b"stored by a process that was then killed")
    sent.open()
    wait_until(lambda: kept(world) == {other.run_id}, "the ended run to be removed")
    assert [each.name for each in world.folder.glob("artifacts/*/v1/*")] == [other.run_id]
    other.open()


def test_only_a_runs_latest_check_keeps_it(fresh_world):
    world = fresh_world
    world.agent("plain", "plain")
    world.agent("checked", "plain", health={"deliverable": "world.delivered"})
    world.write(
        {
            "checks/world.py": """
                import os
                from pathlib import Path

                def delivered(output, context):
                    return Path(os.environ["WORLD"], context["payload"]["id"]).exists()
            """
        }
    )
    node = world.start(*NO_API)
    (world.world / "broken").touch()

    def one_of_each():
        checked = [world.send("checked", id=name) for name in ("failed", "mended", "broken")]
        return *checked, world.send("plain", quoted={"type": "delivered", "passed": False})

    failed, mended, broken, quoting = zip(one_of_each(), one_of_each(), strict=True)
    assert {result["status"] for result in world.results(8)} == {"completed"}
    (world.world / "broken").rename(world.world / "mended")
    for each in mended + broken:
        control.recheck(world.db, each.run_id, "ana")
    for each in mended + broken:
        wait_until(lambda each=each: len(each.receipts("deliverable")) == 2, "its second check")
    assert node.stop() == 0
    as_released = [pair[1].run_id for pair in (failed, mended, broken, quoting)]
    world.db.execute("update ended set check_failed = null where run_id = any (%s)", [as_released])

    world.start("worker", env=BRIEF)
    wait_until(lambda: len(kept(world)) <= 4, "the others to be removed")
    assert kept(world) == {each.run_id for each in failed + broken}


@pytest.fixture
def db(settings):
    migrate(settings)
    with connect(settings) as db:
        yield db


def deploy(db, name, names, days_ago, left_days_ago=None):
    """Its worker stays unless it is said to have left."""
    rows = [{"agent": agent, "slots": 1, "definition": "{}"} for agent in names]
    values = {"deployment": name, "agents": json.dumps(rows), "name": "w", "lease": DAY}
    db.execute(SQL["introduce_deployment"], values)
    worker = scalar(db, SQL["register_worker"], values)
    if left_days_ago is not None:
        db.execute(SQL["release_worker"], {"worker": worker})
    db.execute(
        "update deployments set introduced_at = now_us() - %s, left_at = now_us() - %s "
        "where id = %s",
        (days_ago * DAY, (left_days_ago or days_ago) * DAY, name),
    )


def left_after_pruning(db):
    prune_deployments(db, scalar(db, SQL["now"]) - 30 * DAY)
    return [each.deployment for each in reversed(agents.list_deployments(db))]


def test_old_deployments_are_pruned_but_for_those_that_something_needs(db):
    for day in range(100, 90, -1):
        deploy(db, f"d{day}", ["a"], day, {97: None, 95: 5}.get(day, day - 1))
    db.execute(
        "insert into live (run_id, agent, lane, seq, state, created_at, started_at) "
        "values ('open', 'a', 'k', 0, 'waiting', 0, now_us() - %s)",
        [int(92.5 * DAY)],
    )
    first, has_worker, recent, last = "d100", "d97", "d95", "d91"
    assert left_after_pruning(db) == [first, has_worker, recent, "d93", "d92", last]
    db.execute("delete from live")
    assert left_after_pruning(db) == [first, has_worker, recent, last]
    assert scalar(db, "select count(*) from deployed_agents") == 4


@pytest.mark.parametrize("seed", range(5))
def test_pruning_changes_no_answer_about_agents_and_their_names(db, seed):
    def answers():
        deployed = [frozenset(names) for (names,) in db.execute(SQL["deployed_names"])]
        queries = "current_agents", "first_deployments", "agent_names", "list_agents"
        return [*dict.fromkeys(deployed)], [sorted(db.execute(SQL[query])) for query in queries]

    chance = random.Random(seed)
    for day in range(140, 100, -1):
        names = chance.sample("abc", chance.randint(1, 2))
        deploy(db, f"d{day}", names, day, chance.randint(40, day))
    before = answers()
    assert len(left_after_pruning(db)) <= 3 * 6
    assert answers() == before


def test_a_worker_starts_on_a_deployment_that_is_pruned_just_then(fresh_world):
    world = fresh_world
    world.agent("plain", "plain")
    migrate(world.settings)
    project = load_project(world.directory)
    deploy(world.db, project.deployment, ["plain"], 100, 99)
    with connect(world.settings) as pruning, ThreadPoolExecutor() as pool:
        with pruning.transaction():
            pruning.execute("select from deployments for update")
            registering = pool.submit(register, world.db, world.settings, project)
            wait_until_blocking(pruning, "its wait")
            pruning.execute("delete from deployments")
        assert registering.result(60)
    assert [each.agent_name for each in agents.list_agents(world.db)] == ["plain"]
