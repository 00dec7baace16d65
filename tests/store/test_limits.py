"""Rate limits in SQL. Time passes by moving every stored moment back."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.services import fresh_variables, remove_environment
from support.waiting import wait_until

from keylane.calls.limits import DATED_AHEAD, PATIENCE, Limit
from keylane.clock import SECOND
from keylane.operations.retention import sweep_rates
from keylane.settings import settings_from
from keylane.store.database import open_connection, scalar
from keylane.store.limits import WatchedLimits
from keylane.store.migrate import migrate
from keylane.store.pool import Pool
from keylane.store.sql import SQL

MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
MOMENTS = {
    "rate_spends": "at expires_at",
    "limit_places": "at expires_at",
    "limit_waiters": "called_at",
    "limits": "counted_from expires_at backlog_until held_until refusing_since refusing_until",
}


@pytest.fixture(scope="module")
def migrated(services, tmp_path_factory):
    settings = settings_from(fresh_variables(services), tmp_path_factory.mktemp("limits"))
    migrate(settings)
    yield settings
    remove_environment(services, settings.environment)


class Store:
    def __init__(self, db):
        self.db = db
        self.passed = 0

    def let_pass(self, time):
        self.passed += time
        for table, columns in MOMENTS.items():
            changes = ", ".join(f"{name} = {name} - {time}" for name in columns.split())
            self.db.execute(f"update {table} set {changes}")

    def count(self, table):
        return scalar(self.db, f"select count(*) from {table}")

    def spend(self, most, span, wanted=1):
        """Take places as a claim does. How many it got, and how long until the next."""
        terms = {"most": most, "span": span}
        for granted in range(wanted):
            free_in = "select rate_free_at('r', %(most)s, %(span)s, now_us()) - now_us()"
            if wait := scalar(self.db, free_in, terms):
                return granted, wait
            self.db.execute("select log_rate('r', %(most)s, %(span)s, 1, now_us())", terms)
        return wanted, None

    def ask(self, number, most, span=HOUR, settle=True):
        """For the step and the run of this number. Its place, or True, or else None."""
        terms = {"rate": "r", "most": most, "span": span, "ahead": DATED_AHEAD}
        who = {"step": str(number), "run_id": str(number), "since": number, "pausable": False}
        [(place, at, _, _)] = self.db.execute(SQL["take_place"], terms | who)
        if place and settle:
            self.settle(place)
        self.db.execute("delete from live where run_id = %s", (str(number),))
        if not at:
            self.db.execute(
                "insert into live (run_id, agent, lane, seq, state, created_at, started_at) "
                "values (%s, 'a', %s, 0, 'waiting', 1, 1)",
                (str(number), str(number)),
            )
        return at and (place or True)

    def ask_as(self, number, turn, priority=0, since=None, agent="a", pausable=False, step=""):
        """The same for a run of a tenant, against one call an hour."""
        self.db.execute(
            "insert into live (run_id, agent, lane, seq, state, created_at, started_at) "
            "values (%s, 'a', %s, 0, 'waiting', 1, 1) on conflict do nothing",
            (str(number), str(number)),
        )
        self.db.execute(
            "update live set state = 'waiting', turn = %s, priority = %s, agent = %s "
            "where run_id = %s",
            (turn, priority, agent, str(number)),
        )
        terms = {"rate": "r", "most": 1, "span": HOUR, "ahead": 0, "step": f"{number}{step}"}
        who = {"run_id": str(number), "since": number if since is None else since}
        [(place, *_)] = self.db.execute(SQL["take_place"], terms | who | {"pausable": pausable})
        return place

    def set_paused(self, paused, agent="a"):
        self.db.execute(
            SQL["pause_agent" if paused else "resume_agent"], {"agent": agent, "by": ""}
        )

    def served(self, calls):
        """The runs that get the next places of `ask_as`."""
        order = []
        for _ in range(calls):
            self.let_pass(HOUR)
            [number] = self.woken()
            assert self.ask(number, 1)
            order.append(number)
        return order

    def settle(self, place, made=True):
        self.db.execute(SQL["settle_place"], {"rate": "r", "place": place, "made": made})

    def pause(self, time):
        terms = {"rate": "r", "most": None, "span": SECOND, "pause": time, "patience": PATIENCE}
        return scalar(self.db, SQL["pause_limit"], terms)

    def engaged(self):
        return dict(self.db.execute(SQL["call_waiters"], {"patience": PATIENCE}).fetchall())

    def woken(self):
        self.engaged()
        rows = self.db.execute("select run_id from live where state = 'ready'")
        return sorted(int(run_id) for (run_id,) in rows)


@pytest.fixture
def store(migrated):
    with open_connection(migrated) as db:
        db.execute("set synchronous_commit = off")
        for table in (*MOMENTS, "rates", "limit_turns", "live", "workers", "paused_agents"):
            db.execute(f"delete from {table}")
        db.execute("delete from renamed_agents")
        yield Store(db)


def test_a_rate_grants_what_is_free_and_says_when_more_is(store):
    assert store.spend(5, HOUR, 3) == (3, None)
    store.let_pass(20 * MINUTE)
    granted, wait = store.spend(5, HOUR, 3)
    assert (granted, round(wait / MINUTE)) == (2, 40)
    store.let_pass(41 * MINUTE)
    granted, wait = store.spend(5, HOUR, 9)
    assert (granted, round(wait / MINUTE)) == (3, 19)


@pytest.mark.parametrize("kind", ["starts", "calls"])
@pytest.mark.parametrize(
    ("most", "span", "free"),
    [(4, HOUR, 0), (2, HOUR, 0), (6, HOUR, 2), (4, MINUTE, 4), (4, 9 * HOUR, 0), (5, 9 * HOUR, 1)],
)
def test_changed_terms_count_what_went_before(store, kind, most, span, free):
    def take(most, span):
        if kind == "starts":
            return store.spend(most, span, 9)[0]
        return next(n for n in range(9) if not store.ask(0, most, span))

    assert take(4, HOUR) == 4
    store.let_pass(2 * HOUR if span > HOUR else 2 * MINUTE)
    assert take(most, span) == free


@pytest.mark.parametrize("seed", range(3))
def test_a_call_gets_a_place_exactly_when_its_window_has_one(store, seed):
    chance, dated = random.Random(seed), {}
    for _ in range(60):
        most, span = chance.choice([(3, 10 * HOUR), (5, 10 * HOUR), (2, 3 * HOUR), (6, 20 * HOUR)])
        free = sum(at > store.passed - span for at in dated.values()) < most
        place = store.ask(0, most, span, settle=False)
        assert bool(place) == free
        if place:
            dated[place] = store.passed
        if dated and chance.random() < 0.3:  # late, and in any order
            place, made = chance.choice([*dated]), chance.random() < 0.7
            store.settle(place, made)
            dated[place] = store.passed
            dated = {each: at for each, at in dated.items() if made or each != place}
        store.let_pass(chance.choice([0, 0, 67 * MINUTE]))


def test_connections_that_race_get_no_more_than_the_count(migrated, store):
    def race(first):
        with open_connection(migrated) as db:
            own = Store(db)
            return sum(bool(own.ask(first + n, 25)) for n in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(race, range(0, 40, 10))) == 25


def test_a_place_whose_worker_died_counts_from_the_last_moment_for_its_call(store):
    assert store.ask(0, 1, MINUTE, settle=False)
    store.let_pass(MINUTE + SECOND)
    assert not store.ask(1, 1, MINUTE)
    store.let_pass(DATED_AHEAD)
    assert store.ask(1, 1, MINUTE)


def test_only_the_earliest_are_woken_and_nobody_jumps_the_line(store):
    assert [bool(store.ask(n, 2)) for n in (0, 1, 7, 3, 5, 4)] == [True] * 2 + [False] * 4
    assert store.woken() == []
    assert round(store.engaged()["r"] / MINUTE) == 60
    store.let_pass(HOUR)
    assert not store.ask(8, 2)
    assert store.woken() == store.woken() == [3, 4]
    assert not store.ask(5, 2)
    assert store.ask(4, 2)
    assert store.ask(3, 2)
    assert store.woken() == []


def test_tenants_take_turns_in_a_line(store):
    assert store.ask(0, 1)
    for number in range(1, 9):
        assert not store.ask_as(number, "a noisy", priority=9)
    assert store.served(2) == [1, 2]
    for number, turn in {20: "a quiet", 21: "a quiet", 30: None}.items():
        assert not store.ask_as(number, turn)
    assert store.served(9) == [3, 20, 30, 4, 21, 5, 6, 7, 8]
    assert store.engaged() == {}
    assert store.count("limit_turns") == 0


@pytest.mark.parametrize("other", ["a a", "a z"])
def test_asking_again_takes_no_turn_from_another_tenant(store, other):
    assert store.ask(0, 1)
    for number, turn in {1: "a noisy", 2: "a noisy", 3: other}.items():
        store.ask_as(number, turn)
    assert store.served(1) == [1]
    store.let_pass(HOUR)
    assert not store.ask_as(2, "a noisy")
    assert store.woken() == [3]


def test_priority_orders_a_tenants_calls_and_starves_none(store):
    assert store.ask(0, 1)
    store.ask_as(1, "a t", priority=-1)
    for number in range(2, 13):
        store.ask_as(number, "a t")
    store.ask_as(13, "a t", priority=0.5)
    assert store.served(13) == [13, *range(2, 10), 1, 10, 11, 12]


def test_the_handlers_of_cancelled_runs_go_before_every_tenant(store):
    assert store.ask(0, 1)
    store.ask_as(1, "a t", priority=9)
    for number in (2, 3):
        store.ask_as(number, "a t", since=0)
    assert store.served(3) == [2, 3, 1]


@pytest.mark.parametrize("turn", [None, "a t"])
@pytest.mark.parametrize("name", ["a", "renamed"])
def test_a_paused_agent_s_first_calls_wait_aside_and_keep_their_order(store, turn, name):
    assert store.ask(0, 1)
    for number in (1, 2, 3):
        store.ask_as(number, turn, pausable=True)
    store.ask_as(4, turn)
    store.ask_as(5, None, agent="other", pausable=True)
    store.db.execute("insert into renamed_agents values ('a', 'a'), ('renamed', 'a')")
    store.set_paused(True, name)
    assert not store.ask_as(6, turn, pausable=True)
    assert store.served(2) == [4, 5]
    store.let_pass(HOUR)
    assert not store.ask_as(1, turn, pausable=True)  # as it does at its wait's deadline
    assert store.woken() == []
    store.set_paused(False, name)
    assert not store.ask_as(7, turn, pausable=True)
    assert store.served(5) == [1, 2, 3, 6, 7]
    assert store.engaged() == {}


@pytest.mark.parametrize("comes", [True, False])
def test_a_run_that_was_woken_before_a_pause_is_held_and_holds_nobody_up(store, comes):
    assert store.ask(0, 1)
    store.ask_as(1, None, pausable=True)
    store.ask_as(2, None, agent="other")
    store.let_pass(HOUR)
    assert store.woken() == [1]
    store.set_paused(True)
    assert not (comes and store.ask_as(1, None, pausable=True))
    assert 2 in store.woken()


def test_one_step_tells_that_its_run_is_no_longer_held(store):
    assert store.ask(0, 1)
    store.set_paused(True)
    store.ask_as(1, "a t", pausable=True)
    store.ask_as(1, "a t", since=2, step="b")
    store.db.execute(SQL["leave_line"], {"step": "1b"})
    assert store.served(1) == [1]


def test_a_look_reads_none_of_a_paused_backlog(store):
    def rows_read():
        read = (
            "select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class "
            "where relname ~ '^limit_(waiters|turns)' "
            "and relnamespace = current_schema()::regnamespace"
        )
        with store.db.transaction():
            before = scalar(store.db, read)
            store.engaged()
            return scalar(store.db, read) - before

    assert store.ask(0, 1)
    store.ask_as(1, None, pausable=True)
    store.db.execute(
        "insert into limit_waiters select n, 'r', '1', 'a ' || n, 0, n, null, 'a', false "
        "from generate_series(2, 2500) n;"
        "insert into limit_turns select 'r', turn, back_of_line(turn) from limit_waiters "
        "on conflict do nothing"
    )
    store.ask_as(3000, "other t", agent="other")
    store.set_paused(True)
    store.let_pass(HOUR)
    assert [store.woken() for _ in range(3)] == [[], [], [3000]]
    wait_until(lambda: 0 < rows_read() < 20)  # an index has old entries while a snapshot may


def test_a_run_that_has_ended_or_does_not_come_holds_nobody_up(store):
    for number in range(5):
        store.ask(number, 1)
    store.db.execute("delete from live where run_id = '1'")
    store.db.execute("update live set quarantine = '[]' where run_id = '2'")
    store.let_pass(HOUR)
    assert store.woken() == [3]
    store.let_pass(MINUTE)
    assert store.woken() == [3, 4]


def test_when_the_workers_change_one_waiter_brings_the_new_terms(store):
    for number in range(5):
        store.ask(number, 1)
    store.db.execute("update limits set crew = crew + 1")
    assert store.woken() == store.woken() == [1]
    assert store.ask(1, 4)
    assert store.woken() == [2, 3]


def test_a_pause_holds_everyone_and_then_lets_a_few_go_at_a_time(store):
    assert store.engaged() == {}
    assert store.pause(MINUTE)
    assert not any(store.ask(number, None) for number in range(12))
    assert store.woken() == []
    store.let_pass(MINUTE)
    rounds = []
    while woken := store.woken():
        rounds.append(len(woken))
        assert all(store.ask(number, None) for number in woken)
    assert rounds == [1, 1, 2, 3, 4, 1]
    assert "r" in store.engaged()
    store.db.execute(SQL["end_refusals"], {"rate": "r"})
    assert store.engaged() == {}


def test_a_provider_that_only_refuses_stops_being_waited_for(store):
    held = []
    for _ in range(7):
        held.append(store.pause(MINUTE))
        store.let_pass(MINUTE)
    assert held == [True] * 6 + [False]
    assert store.ask(0, None)
    store.db.execute(SQL["end_refusals"], {"rate": "r"})
    assert store.pause(MINUTE)


def test_a_worker_asks_only_about_a_provider_that_may_be_paused(migrated, store):
    async def once_known(limits):
        async with asyncio.timeout(60):
            while limits.may_be_paused(Limit("another", None, 1)):
                await asyncio.sleep(0.01)
        return limits.may_be_paused(Limit("r", None, 1))

    async def watch():
        limits = WatchedLimits(pool := Pool(migrated))
        calling = asyncio.create_task(limits.call_waiters())
        before = await once_known(limits)
        store.pause(MINUTE)
        limits.look()
        after = await once_known(limits)
        calling.cancel()
        await pool.close()
        return before, after

    assert asyncio.run(watch()) == (False, True)


def test_the_sweep_deletes_only_what_no_longer_counts(store):
    def swept():
        sweep_rates(store.db, threading.Event())
        return [store.count(table) for table in ("rates", "rate_spends", "limits", "limit_places")]

    for number in range(2):
        assert store.spend(2, HOUR)[0]
        assert store.ask(number, 2)
        store.let_pass(40 * MINUTE)
    assert store.ask(2, 2)
    assert swept() == [1, 1, 1, 2]
    assert store.spend(2, HOUR, 2)[0] == 1
    assert not store.ask(3, 2)
    store.db.execute("delete from live")
    store.let_pass(2 * HOUR)
    assert store.engaged() == {}
    assert swept() == [0, 0, 0, 0]
    assert store.count("limit_waiters") == 0
