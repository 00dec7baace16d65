"""Tickers against a real PostgreSQL whose clock the test sets, years away from this machine's."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY
from support.services import fresh_variables, remove_environment
from support.system import write_files

from keylane.clock import SECOND, from_datetime, to_datetime
from keylane.health.report import judge
from keylane.lanes.ticks import is_run_of
from keylane.messages.reading import read_receipt
from keylane.operations.schedules import rows, rules
from keylane.operations.schedules.listing import list_schedules
from keylane.operations.schedules.ticker import take_turn
from keylane.operations.schedules.watch import ScheduleWatch
from keylane.project.loader import load_project
from keylane.recovery.ticks import settle_schedules, unarrived_ticks
from keylane.settings import settings_from
from keylane.store.database import open_connection
from keylane.store.migrate import migrate
from keylane.store.outbox import outgoing_in
from keylane.store.renames import record_renames
from keylane.worker.lease import register

CLOCK = """
    create table test_clock as select 0::bigint as at;
    create or replace function now_us() returns bigint language sql as 'select at from test_clock'
"""
HOURLY = "0 * * * *"


class Clockwork:
    def __init__(self, settings, db, folder):
        self.settings, self.db, self.folder = settings, db, folder
        self.numbers = itertools.count()
        self.submits, self.receipts = [], []
        self.watch = ScheduleWatch(None, 30 * 86400 * SECOND)
        self.set("00:30")

    def set(self, time, day=1):
        self.now = from_datetime(datetime.fromisoformat(f"2031-01-{day:02}T{time}Z"))
        self.db.execute("update test_clock set at = %s", [self.now])

    def deploy(self, schedule=HOURLY, name="job", agents=("aa",), agent="", **config):
        """A worker of this project starts, and its node takes a turn."""
        files = {
            f"agents/{a}.yaml": f"name: {a}\ndescription: d\nmodel: x/y\n{agent}" for a in agents
        }
        if schedule:
            spec = {"type": "cron", "agents": agents, "config": {"schedule": schedule, **config}}
            files[f"connectors/{name}.yaml"] = json.dumps(spec)
        write_files(folder := self.folder / str(next(self.numbers)), files)
        project = load_project(folder)
        record_renames(self.db, project)
        register(self.db, self.settings, project)
        self.db.execute("update workers set expires_at = 9e18")
        self.turn(project)
        return project

    def restart(self, project):
        register(self.db, self.settings, project)
        self.db.execute("update workers set expires_at = 9e18")
        self.turn(project)

    def stop(self, project):
        self.db.execute("delete from workers where deployment = %s", [project.deployment])

    def turn(self, *projects, at=None, day=1, arrive=True):
        if at:
            self.set(at, day)
        for project in projects:
            take_turn(self.db, project)
        if arrive:
            self.db.execute("delete from sent_ticks")

    def _read_outbox(self):
        for _, parcel in sorted(self.db.execute("delete from outbox returning id, parcel")):
            for topic, _, value in outgoing_in(parcel):
                if topic == "commands":
                    self.submits.append(json.loads(value))
                else:
                    self.receipts.append(read_receipt(value))

    def sent(self):
        self._read_outbox()
        return [
            f"{s['event']['agent']} {s['payload']['triggered_at'][11:16]}" for s in self.submits
        ]

    def alarms(self):
        self.watch.look(self.db)
        self._read_outbox()
        return [v.reason for v in judge(self.receipts, to_datetime(self.now)) if v.needs_person]

    def state(self):
        return [each.state for each in list_schedules(self.db)]


@pytest.fixture(scope="module")
def database(services, tmp_path_factory):
    settings = settings_from(fresh_variables(services), tmp_path_factory.mktemp("schedules"))
    migrate(settings)
    with open_connection(settings) as db:
        db.execute(CLOCK)
        yield settings, db
    remove_environment(services, settings.environment)


@pytest.fixture
def works(database, tmp_path):
    settings, db = database
    for table in ["schedules", "sent_ticks", "outbox", "workers", "deployments", "renamed_agents"]:
        db.execute(f"delete from {table}")
    db.execute("delete from paused_agents; delete from environment")
    db.execute("delete from shelved_schedules")
    return Clockwork(settings, db, tmp_path)


def test_racing_nodes_send_each_tick_once_for_each_agent(works):
    project = works.deploy(agents=("aa", "bb"))
    connections = [open_connection(works.settings) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for hour in range(1, 9):
            works.turn(at=f"0{hour}:00")
            list(pool.map(lambda db: take_turn(db, project), connections))
    for db in connections:
        db.close()
    assert sorted(works.sent()) == [f"{a} 0{h}:00" for a in ("aa", "bb") for h in range(1, 9)]
    assert not works.alarms()


def test_a_node_that_froze_after_reading_stores_nothing(works):
    old = works.deploy()
    [read] = rows.read_rows(works.db)
    works.turn(old, at="01:00")
    assert not rows.store(works.db, read, read, works.now, deployment=old.deployment)
    works.deploy(catch_up="all")
    [read] = rows.read_rows(works.db)
    assert not rows.store(works.db, read, None, works.now, deployment=old.deployment)
    assert rows.read_rows(works.db) == [read]


@pytest.mark.parametrize(
    ("catch_up", "back_at", "hours", "skipped"),
    [
        ("latest", "03:30", [3], "2 ticks, from 2031-01-01T01:00:00Z to 2031-01-01T02:00:00Z"),
        ("latest", "03:00:20", [3], "2 ticks"),
        ("latest", "01:59", [1], None),
        ("all", "03:30", [1, 2, 3], None),
        ("none", "03:30", [], "3 ticks"),
        ("none", "02:00:20", [2], "the tick of 2031-01-01T01:00:00Z"),
        ("none", "01:01:00", [1], None),
        ("none", "01:01:01", [], "the tick of"),
    ],
)
def test_after_downtime(works, catch_up, back_at, hours, skipped):
    project = works.deploy(catch_up=catch_up)
    works.turn(project, project, at=back_at)
    assert works.sent() == [f"aa 0{hour}:00" for hour in hours]
    assert [skipped in reason for reason in works.alarms()] == [True] * bool(skipped)
    works.turn(project, at="04:00")
    assert works.sent()[-1] == "aa 04:00"


def test_a_long_catch_up_goes_only_as_fast_as_its_runs_are_stored(works):
    project = works.deploy("* * * * *", catch_up="all")
    works.turn(*[project] * 5, at="06:30", arrive=False)
    assert len(works.sent()) == rules.BATCH
    for _ in range(5):
        works.turn(project)
    assert len(set(works.sent())) == len(works.sent()) == 360


def test_weeks_of_missed_seconds_are_not_all_counted(works):
    project = works.deploy("* * * * * *", missed_after=1)
    works.turn(project, at="00:30", day=31)
    assert len(works.sent()) == 2
    [reason] = works.alarms()
    assert "at least 10,000 ticks, from 2031-01-01T00:30:01Z to 2031-01-31T00:29:58Z" in reason


def test_an_overdue_tick_is_not_green_until_it_runs(works):
    project = works.deploy()
    works.set("01:00:59")
    assert (works.alarms(), works.state()) == ([], ["scheduled"])
    works.set("01:05")
    assert "no worker has sent it" in works.alarms()[0]
    assert works.state() == ["overdue"]
    labels = {"connector": "job", "agent": "aa"}
    assert REGISTRY.get_sample_value("keylane_tick_overdue_seconds", labels) == 300

    works.db.execute("insert into paused_agents values ('aa', 'ana', 0)")
    works.turn(project, at="01:06")
    assert (works.sent(), works.alarms(), works.state()) == ([], [], ["paused"])
    works.db.execute("delete from paused_agents")
    works.set("01:07")
    assert len(works.alarms()) == 1

    works.turn(project, at="01:08")
    assert (works.sent(), works.alarms(), works.state()) == (["aa 01:00"], [], ["scheduled"])
    [verdict] = judge(works.receipts, to_datetime(works.now))
    assert verdict.continued_in == works.submits[0]["event"]["run_id"]


def test_an_outage_of_kafka_is_downtime_too(works):
    project = works.deploy("*/10 * * * *")
    for minute in (40, 50, 59):
        works.turn(project, at=f"00:{minute}", arrive=False)
    assert works.sent() == ["aa 00:40"]
    assert "has not come through Kafka" in works.alarms()[0]
    works.turn(at="01:05")
    works.turn(project)
    assert works.sent() == ["aa 00:40", "aa 01:00"]
    assert works.alarms() == ["the schedule skipped the tick of 2031-01-01T00:50:00Z, for aa"]


def test_a_tick_that_never_arrives_does_not_end_the_schedule(works):
    project = works.deploy("0 */2 * * *")
    works.turn(project, at="02:00", arrive=False)
    works.turn(project, at="04:00", arrive=False)
    assert works.sent() == ["aa 02:00", "aa 04:00"]


def test_only_the_active_deployment_ticks_and_a_rollback_goes_on(works):
    old = works.deploy(payload={"version": 1})
    works.set("01:00")
    new = works.deploy(payload={"version": 2})
    works.turn(old, new, at="02:00")
    works.stop(new)
    works.turn(new, old, at="03:00")
    assert works.sent() == ["aa 01:00", "aa 02:00", "aa 03:00"]
    assert [each["payload"]["version"] for each in works.submits] == [2, 2, 1]


def test_new_times_begin_now_and_the_old_ones_last_tick_still_runs(works):
    old = works.deploy()
    works.set("01:20")
    new = works.deploy("10 * * * *")
    works.turn(old, new, at="02:10")
    assert works.sent() == ["aa 01:00", "aa 02:10"]
    assert [each["payload"]["schedule"] for each in works.submits] == [HOURLY, "10 * * * *"]


def test_a_schedule_that_comes_back_owes_nothing(works):
    old = works.deploy()
    works.set("01:30")
    assert len(works.alarms()) == 1
    works.set("01:40")
    without = works.deploy(None)
    assert works.state() == []
    assert works.alarms() == ["the schedule skipped the tick of 2031-01-01T01:00:00Z, for aa"]
    works.turn(old, without, at="02:00")
    works.stop(without)
    works.turn(old, at="03:30")
    works.turn(old, at="04:00")
    assert works.sent() == ["aa 04:00"]


@pytest.mark.parametrize(
    ("earlier", "catch_up", "sent", "alarms"),
    [
        (None, "latest", ["aa 02:00"], 1),
        (None, "all", ["aa 01:00", "aa 02:00"], 0),
        (None, "none", [], 1),
        ("0 9 * * *", "all", ["aa 01:00", "aa 02:00"], 0),
        ("30 1 * * *", "all", ["aa 01:30"], 0),  # its own tick has taken their place
    ],
)
def test_a_restart_beside_an_old_worker_is_downtime(works, earlier, catch_up, sent, alarms):
    old = works.deploy(earlier)
    works.set("00:40")
    new = works.deploy(catch_up=catch_up)
    works.stop(new)
    works.turn(old, at="01:00:10" if earlier is None else "00:59")
    works.turn(old, at="01:30")
    works.set("02:10")
    works.restart(new)
    works.turn(new)
    assert (works.sent(), len(works.alarms())) == (sent, alarms)
    works.stop(new)
    works.turn(old, at="02:20")
    works.restart(new)
    works.turn(new, at="03:00")
    assert (works.sent(), len(works.alarms())) == ([*sent, "aa 03:00"], alarms)


def test_another_deployment_after_a_rollback_owes_nothing(works):
    old = works.deploy(None)
    works.set("00:40")
    works.stop(works.deploy())
    works.turn(old, at="00:50")
    works.set("02:10")
    works.turn(works.deploy(catch_up="all"), at="03:00")
    assert (works.sent(), works.alarms()) == (["aa 03:00"], [])


def test_housekeeping_removes_the_schedules_of_a_project_that_has_none(works):
    project = works.deploy()
    works.set("00:40")
    without = works.deploy(None)
    works.stop(without)
    works.turn(project)
    register(works.db, works.settings, without)
    assert works.state() == ["scheduled"]
    ScheduleWatch(without, SECOND).look(works.db)
    assert works.state() == []


@pytest.mark.parametrize(
    ("change", "sent"),
    [
        ({"name": "other"}, ["aa 01:00", "aa 02:00"]),
        ({"agents": ["bb"], "agent": "renamed_from: aa"}, ["bb 01:00", "bb 02:00"]),
        ({"agents": ["aa", "bb"]}, ["aa 01:00", "aa 02:00", "bb 02:00"]),
    ],
)
def test_a_tick_that_is_due_across_a_rename_runs_once(works, change, sent):
    old = works.deploy()
    works.set("01:00:05")
    new = works.deploy(**change)
    works.turn(old, new, at="02:00")
    assert (works.sent(), works.alarms()) == (sent, [])


@pytest.mark.parametrize("had_row", [True, False])
def test_a_restored_schedule_goes_on_from_its_last_result(works, had_row):
    project = works.deploy(agents=("aa", "bb"), catch_up="all")
    works.db.execute(f"create temp table backup as select * from schedules where {had_row}")
    works.turn(project, at="02:00")
    assert works.sent() == ["aa 01:00", "aa 02:00", "bb 01:00", "bb 02:00"]
    results = [each["event"]["run_id"] for each in works.submits[:3]]
    works.db.execute("delete from schedules; insert into schedules table backup; drop table backup")
    works.set("03:30")
    settle_schedules(works.db, project, results, restored=True)
    restore = "insert into environment (id, home, restored_at) values ('x', 0, now_us())"
    works.db.execute(restore)
    works.turn(project, at="04:00")
    assert works.sent()[4:] == ["aa 03:00", "aa 04:00", "bb 02:00", "bb 03:00", "bb 04:00"]
    in_doubt = ["restored_at" in each["event"] for each in works.submits[4:]]
    assert in_doubt == [True, False, True, True, False]


def test_a_tick_whose_run_was_lost_is_sent_again_under_another_id(works):
    project = works.deploy(catch_up="all")
    works.turn(project, at="02:00", arrive=False)
    works.sent()
    lost, kept = (each["event"]["run_id"] for each in works.submits)
    again = [each.event.run_id for each in unarrived_ticks(works.db, {lost}, works.now + 1)]
    assert again[0] != lost and is_run_of(again[0], "job", "aa") and again[1:] == [kept]


@given(
    st.sampled_from(["latest", "all", "none"]),
    st.sampled_from([1, 60, 600]),
    st.lists(st.integers(0, 1000 * SECOND), max_size=6),
)
def test_each_tick_is_run_or_reported_and_never_both(catch_up, missed_after, pauses):
    names = {"name": "job", "original": "aa", "agent": "aa", "timezone": "UTC"}
    terms = {"expression": "* * * * *", "catch_up": catch_up, "missed_after": missed_after * SECOND}
    minute, now, next_at, seen = 60 * SECOND, 0, 60 * SECOND, []
    for pause in pauses:
        now += pause
        found = rules.due(rows.Row(**names, **terms, next_at=next_at), now)
        if gap := found.gap:
            assert catch_up != "all" and now - gap.last > missed_after * SECOND
            skipped = range(gap.first, gap.last + 1, minute)
            assert len(skipped) == gap.ticks
            assert found.run or catch_up == "none"
            seen += skipped
        missed = [at for at in found.run if now - at > missed_after * SECOND]
        assert len(missed) <= {"latest": 1, "none": 0, "all": rules.BATCH}[catch_up]
        seen, next_at = seen + found.run, found.next_at
    assert seen == [*range(minute, now + 1, minute)]
