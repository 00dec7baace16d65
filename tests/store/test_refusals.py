"""An error that will pass is waited out. One that will not harms only the run that causes it."""

import asyncio

import pytest
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World

from keylane.errors import KeylaneError
from keylane.journal.changes import Change
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.pool import Pool
from keylane.store.sql import SQL
from keylane.worker.writer import NotStored, Writer


def inject(db, state, event, condition):
    db.execute(f"""
        create function fail_{state}() returns trigger language plpgsql as $$ begin
            if {condition} then raise exception 'injected' using errcode = '{state}'; end if;
            return new;
        end $$;
        create trigger fail_{state} before {event} for each row execute function fail_{state}()
    """)


@pytest.fixture
def settings(url, at):
    return at(url)


@pytest.fixture
def db(settings):
    """With one worker, whose id is 1, and its agent `a`."""
    migrate(settings)
    with connect(settings) as db:
        agents = '[{"agent": "a", "slots": 1000, "definition": "{}"}]'
        worker = {"deployment": "d", "agents": agents, "name": "test", "lease": 10**9}
        db.execute(SQL["introduce_deployment"], worker)
        db.execute(SQL["register_worker"], worker)
        yield db


def write(settings, changes):
    async def commit():
        writer = Writer(settings, 1)
        stored = asyncio.gather(*map(writer.submit, changes), return_exceptions=True)
        writing = asyncio.create_task(writer.run(lambda: 0, lambda claims: None))
        done, _ = await asyncio.wait([stored, writing], timeout=30, return_when="FIRST_COMPLETED")
        assert done, "the commit is retried for ever"
        return done.pop().result()

    return asyncio.run(commit())


def test_every_transient_state_is_waited_out(settings, db, monkeypatch):
    monkeypatch.setattr("keylane.store.pool.RETRY_SECONDS", 0)
    states = [
        "08006",
        "25006",
        "25P03",
        "25P04",
        "40001",
        "40P01",
        "53100",
        "53200",
        "55P03",
        "57014",
        "57P01",
        "58030",
    ]
    for state in states:  # each fails once, because a rollback does not undo a sequence
        db.execute(f"create sequence once_{state}")
        inject(db, state, "insert on journal", f"nextval('once_{state}') = 1")
    assert write(settings, [Change("a", b"{}")]) == [None]
    assert scalar(db, "select count(*) from journal") == 1


@pytest.mark.parametrize("state", ["54000", "54001", "XX001", "P0001"])
def test_a_permanent_state_refuses_only_its_own_change(settings, db, state):
    inject(db, state, "insert on journal", "new.run_id = 'b'")
    outcomes = write(settings, [Change(name, b"{}") for name in "abc"])
    assert [type(each) is NotStored for each in outcomes] == [False, True, False]
    assert scalar(db, "select array_agg(run_id order by n) from journal") == ["a", "c"]


def test_a_change_that_is_too_large_is_not_sent(settings, db):
    outcomes = write(settings, [Change("a", b"{}"), Change("b", b" " * (2**28 + 1)), Change("c")])
    assert [type(each) is NotStored for each in outcomes] == [False, True, False]
    assert "256 MiB" in str(outcomes[1])


@pytest.mark.parametrize(
    ("state", "event"), [("42501", "insert on journal"), ("54000", "update on workers")]
)
def test_an_error_that_no_run_causes_ends_the_worker(settings, db, state, event):
    inject(db, state, event, "true")
    with pytest.raises(KeylaneError, match="injected"):
        write(settings, [Change("a", b"{}"), Change("b", b"{}")])


def test_the_pool_raises_a_permanent_error(settings, db):
    inject(db, "54000", "update on workers", "true")

    async def ask():
        pool = Pool(settings)
        try:
            await asyncio.wait_for(pool.query("start_draining", worker=1), 30)
        finally:
            await pool.close()

    with pytest.raises(KeylaneError, match="injected"):
        asyncio.run(ask())


def test_a_claim_is_bounded_by_bytes_and_leaves_no_run_behind(db):
    megabytes = {"r0": 10, "r1": 10, "r2": 10, "r3": 10, "r4": 40, "r5": 1, "r6": 1}
    for run, size in megabytes.items():
        db.execute(
            "insert into live (run_id, agent, lane, seq, state, created_at, due) "
            "values (%(run)s, 'a', %(run)s, 0, 'ready', 0, 0)",
            {"run": run},
        )
        db.execute(
            "insert into journal (run_id, body) "
            "select %s, repeat('x', 1024 * 1024) from generate_series(1, %s)",
            (run, size),
        )
    claims = []
    for number in range(1, 5):
        claim = (
            f"select claimed, left_over from commit_batch(1, {number}, 250, true{', null' * 10})"
        )
        (_, left_over), *runs = db.execute(claim)
        claims.append(([run for run, _ in runs], left_over))
    assert claims == [
        (["r0", "r1", "r2"], True),
        (["r3"], True),
        (["r4"], True),
        (["r5", "r6"], False),
    ]


@pytest.fixture(scope="module")
def world(services, server, tmp_path_factory):
    services = services._replace(database=server.url)
    with World(services, tmp_path_factory.mktemp("world"), LONG_LEASE) as world:
        world.agent("job", "plain")
        world.start()
        yield world


def sent_while_paused(world, count):
    world.db.execute("insert into paused_agents values ('job', 'ana', 0)")
    sent = [world.send("job") for _ in range(count)]
    for each in sent:
        each.reaches("queued")
    return sent


def resume(world):
    world.db.execute("delete from paused_agents")


def quarantine_of(world, sent):
    query = "select quarantine from live where run_id = %s and owner is null"
    return wait_until(lambda: scalar(world.db, query, [sent.run_id]), what="its quarantine")


@pytest.mark.parametrize(
    ("event", "condition"),
    [
        ("insert on journal", "true"),  # the note of its quarantine too
        ("insert on ended", "true"),
        ("update on live", "new.state = 'running'"),
    ],
)
def test_a_run_that_postgres_refuses_is_quarantined_and_the_others_go_on(world, event, condition):
    first, bad, last = sent_while_paused(world, 3)
    inject(world.db, "54000", event, f"new.run_id = '{bad.run_id}' and {condition}")
    try:
        resume(world)
        assert "injected" in quarantine_of(world, bad)
        assert [each.result()["status"] for each in (first, last)] == ["completed"] * 2
    finally:
        world.db.execute("drop function fail_54000 cascade")
    assert len(bad.log()) == (event == "insert on ended")
    world.json("runs", "abort", bad.run_id)
    assert bad.result()["status"] == "cancelled"
    assert world.nodes[0].running
