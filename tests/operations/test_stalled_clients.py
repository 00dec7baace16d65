"""A client that stops at any point holds no lock, and one that goes on does not act on old news."""

import itertools
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from psycopg.conninfo import make_conninfo
from support.nodes import KEYLANE, environ
from support.stalling import StallingProxy
from support.waiting import wait_until
from support.world import World

from keylane.errors import Conflict
from keylane.journal.entries import Note
from keylane.operations import agents, control, verdicts, waits
from keylane.operations.clearing import acknowledging
from keylane.operations.runs import find
from keylane.settings import settings_from
from keylane.store.database import connect, open_connection, scalar
from keylane.store.migrate import migrate, migrations

# The relay keeps the outbox's rows until Kafka has them, which holds up no insert.
LOCKS_HELD = """
    select query, coalesce(relname, 'the scheduling lock')
    from pg_stat_activity join pg_locks using (pid) left join pg_class c on c.oid = relation
    where client_port = %s and starts_with(state, 'idle') and (
        (locktype = 'advisory' and objid = 1)
        or (mode <> 'AccessShareLock' and relname !~ 'outbox')
    )
"""
ASKING = {
    "agents/asking.yaml": """
        {name: asking, description: Asks., type: workflow, workflow: asking.ask,
         max_concurrent_runs: 10, concurrency: {key: key}}
    """,
    "workflows/asking.py": """
        async def ask(run, payload):
            await run.approval("Go on?", timeout=3600)
            return await run.signal("go", timeout=3600)
    """,
}


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    """Its node and `db` go through the proxy. `held` is what they held while they were stalled."""
    # PostgreSQL ends a transaction that has been idle for a lease.
    with World(services, tmp_path_factory.mktemp("world"), {"KEYLANE_LEASE_SECONDS": 600}) as world:
        world.write(ASKING)
        for tool in ("plain", "reading", "hasty"):
            world.agent(tool, tool)
        world.held, world.stalls = set(), itertools.count()

        def look(port):
            next(world.stalls)
            if not world.direct.closed:
                world.held.update(world.direct.execute(LOCKS_HELD, [port]).fetchall())

        with (
            open_connection(world.settings) as world.direct,
            StallingProxy(services.database, look) as proxy,
        ):
            world.env["KEYLANE_DATABASE_URL"] = proxy.url
            world.node = world.start()
            yield world


def asking(world):
    sent = world.send("asking")
    sent.reaches("waiting")
    [token] = [
        each.resume_token
        for each in waits.list_approvals(world.direct)
        if each.run_id == sent.run_id
    ]
    return sent, token


def settings_at(world, url):
    variables = {name: str(value) for name, value in world.env.items()}
    return settings_from(variables | {"KEYLANE_DATABASE_URL": url}, world.directory)


def test_a_suspended_command_stalls_no_run(services, world):
    sent, _ = asking(world)
    url = make_conninfo(services.database, application_name=sent.run_id)
    blocked = (
        "select 1 from pg_stat_activity where application_name = %s and wait_event = 'advisory'"
    )
    with connect(settings_at(world, services.database)) as holder, holder.transaction():
        holder.execute("select lock_scheduling()")
        command = subprocess.Popen(
            [*KEYLANE, "runs", "cancel", sent.run_id],
            env=environ(world.env | {"KEYLANE_DATABASE_URL": url}),
            cwd=world.directory,
        )
        wait_until(lambda: scalar(world.direct, blocked, [sent.run_id]), "its wait for the lock")
        command.send_signal(signal.SIGSTOP)
    try:
        assert world.send("plain").result()["status"] == "completed"
    finally:
        command.send_signal(signal.SIGCONT)
    assert command.wait(60) == 0
    assert sent.result()["status"] == "cancelled"


def test_no_command_and_no_node_holds_a_lock_while_it_waits_for_an_answer(world):
    db, artifacts = world.db, world.artifacts
    (early, token), (late, late_token), (idle, _) = (asking(world) for _ in range(3))
    assert not waits.signal(db, artifacts, early.run_id, "go", b"1", "ana").awaited
    waits.decide_approval(db, token, True, "ana")
    waits.decide_approval(db, late_token, True, "ana")
    wait_until(lambda: late.run_id in [each.run_id for each in waits.list_signals(db)])
    assert waits.signal(db, artifacts, late.run_id, "go", b"2", "ana").awaited
    assert (early.result()["output"], late.result()["output"]) == (1, 2)
    control.recheck(db, early.run_id, "ana")
    control.reopen(db, early.run_id, "ana")
    control.recover(db, idle.run_id, "ana")
    assert verdicts.run_state(db, idle.run_id).recovered
    control.cancel(db, idle.run_id, "ana")
    running = world.send("reading", "gate").started()
    assert control.cancel(db, running.run_id, "ana").cancel_requested
    assert idle.result()["status"] == running.result()["status"] == "cancelled"
    running.open()
    for paused in (True, False):
        agents.set_paused(db, "plain", paused, "ana")

    doubtful = world.send("hasty", "gate")
    seen = {"verdicts": ["uncertain_effect"], "run_id": doubtful.run_id}
    wait_until(lambda: verdicts.list_verdicts(db, **seen), "its verdict")
    acknowledging.acknowledge(db, "hasty", doubtful.run_id, "uncertain_effect", "ana")
    [effect] = wait_until(lambda: waits.list_effects(db), "its unknown effect")
    waits.resolve_effect(db, artifacts, effect.operation_id, True, None, "ana")
    doubtful.result()

    assert next(world.stalls) > 100
    assert world.held == set()


def approve(db, sent, token):
    return waits.decide_approval(db, token, True, "ana")


def cancel(db, sent, token):
    return control.cancel(db, sent.run_id, "ana")


def recover(db, sent, token):
    return control.recover(db, sent.run_id, "ana")


@pytest.mark.parametrize("command", [approve, cancel, recover])
def test_a_command_that_is_overtaken_at_any_point_acts_only_once(services, world, command):
    def attempt(db):
        with suppress(Conflict):
            done.append(command(db, sent, token))

    def overtake(_):
        if next(answers) == point:
            attempt(world.direct)

    with (
        StallingProxy(services.database, lambda _: None) as proxy,
        connect(settings_at(world, proxy.url)) as db,
    ):
        proxy.stalled = overtake
        for point in itertools.count():
            (sent, token), done, answers = asking(world), [], itertools.count()
            attempt(db)
            assert len(done) == 1
            rows = find(world.direct, sent.run_id).journal
            assert sum(isinstance(row, Note) for row in rows) == 1
            if next(answers) <= point:
                break
    assert point > 1


def test_runs_of_a_removed_agent_are_quarantined_without_holding_a_lock(world):
    sent, _ = asking(world)
    (world.directory / "agents/asking.yaml").unlink()
    world.start()
    assert world.node.stop() == 0
    sent.reaches("quarantined")
    sent.judged("stuck")
    control.decide_quarantine(world.db, sent.run_id, "abort", "ana")
    assert sent.result()["status"] == "cancelled"
    assert world.held == set()


def test_a_migration_that_waits_for_a_table_lets_claims_pass(settings, monkeypatch):
    migrate(settings)
    later = migrations() | {9000: b"alter table live add later integer"}
    monkeypatch.setattr("keylane.store.migrate.migrations", lambda: later)
    waiting = "select 1 from pg_locks where relation = 'live'::regclass and not granted"
    with ThreadPoolExecutor() as pool, connect(settings) as dump, connect(settings) as db:
        db.execute("set lock_timeout = '20s'")
        with dump.transaction():
            dump.execute("select from live")
            migrating = pool.submit(migrate, settings)
            wait_until(lambda: scalar(db, waiting), "the migration's wait")
            db.execute("select lock_scheduling(), wake_sleepers()")
        migrating.result(60)
        assert scalar(db, "select max(version) from migrations") == 9000
