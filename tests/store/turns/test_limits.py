"""Caps and rate limits, also through deploys, and what they leave behind."""

import pytest
from store.turns.queues import Worker, admit, pass_time, tenant, tenants_of

from keylane.operations.queries import rows_of
from keylane.store.database import connect, scalar
from keylane.store.flows import tidy_flows
from keylane.store.sql import SQL

MINUTE = 60_000_000


def hold(db, run_id):
    query = "select h.* from live, start_hold(agent, turn, started_at is null) h where run_id = %s"
    return db.execute(query, [run_id]).fetchone()


def first_start(db):
    return scalar(db, "select min(started_at) from runs")


def test_a_rate_limit_slides_and_says_when_to_ask_again(db):
    worker = Worker(db, slots=9, rate_limit="3/minute")
    runs = admit(db, [None])
    assert worker.work(9) == runs
    pass_time(db, 40)
    runs = admit(db, [None] * 6)
    assert worker.work(9) == runs[:2]
    assert worker.claim() == []
    frees = first_start(db) + MINUTE // 3
    assert (worker.next_due, worker.left_over) == (frees, False)
    assert not scalar(db, "select turns_waiting('a')")
    assert hold(db, runs[2]) == ("agent_rate", frees, "3/minute")
    pass_time(db, 20)
    assert scalar(db, "select turns_waiting('a')")
    assert worker.work(9) == runs[2:3]


@pytest.mark.parametrize("limit", [{"rate_limit": "1/hour"}, tenant(rate_limit="1/hour")])
def test_going_on_after_a_wait_or_a_takeover_is_no_start(db, limit):
    worker = Worker(db, slots=2, **limit)
    first, _ = admit(db, ["t", "t"])
    assert worker.claim() == worker.claim(wake=[first]) == [first]
    heir = Worker(db, joins=worker)
    worker.leave()
    assert heir.claim() == [first]
    assert scalar(db, "select sum(spent) from rates") == 1


def test_a_tenant_at_its_limit_holds_back_nobody_and_spends_nothing_of_the_agents(db):
    worker = Worker(db, slots=9, rate_limit="5/minute", **tenant(rate_limit="2/minute"))
    noisy = admit(db, ["noisy"] * 9)
    assert worker.claim() == noisy[:2]
    assert worker.next_due == first_start(db) + MINUTE
    assert hold(db, noisy[2]) == ("tenant_rate", worker.next_due, "2/minute")
    admit(db, ["b", "c", "d", "e"])
    assert tenants_of(worker.claim()) == ["b", "c", "d"]
    pass_time(db, 60)
    assert tenants_of(worker.claim()) == ["e", "noisy", "noisy"]


def test_a_cap_counts_slots_and_holds_back_woken_runs_too(db):
    worker = Worker(db, slots=9, **tenant(max_concurrent_runs=2))
    one, two, three, four = admit(db, ["t"] * 4)
    assert worker.claim() == [one, two]
    assert worker.claim(sleep=[one]) == [three]
    db.execute("select deliver_mail(%s)", [one])
    other = admit(db, ["other"])
    assert hold(db, other[0]) == (None, None, None)
    assert worker.claim() == other
    assert not worker.left_over
    assert hold(db, one) == hold(db, four) == ("tenant_cap", None, "2")
    assert worker.claim(end=[two]) == [one]
    assert worker.claim(end=[one]) == [four]


def test_a_pause_holds_back_only_fresh_runs(db):
    worker = Worker(db, slots=9, **tenant())
    started = admit(db, ["t"])
    assert worker.claim() == started
    db.execute("insert into paused_agents values ('a', 'ana', 0)")
    fresh = admit(db, ["t", "u"])
    assert worker.claim(wake=started) == started
    db.execute("delete from paused_agents")
    assert sorted(worker.claim()) == fresh


@pytest.mark.parametrize(
    ("changed", "after", "starts"),
    [
        ("3/minute", 0, 0),
        ("2/minute", 0, 0),
        ("5/minute", 0, 2),
        ("3/hour", 90, 0),
        ("3/10 seconds", 10, 3),
    ],
)
@pytest.mark.parametrize("limit", [dict, tenant])
def test_a_new_deployment_counts_the_earlier_starts(db, limit, changed, after, starts):
    before = Worker(db, slots=9, **limit(rate_limit="3/minute"))
    admit(db, ["t"] * 20)
    assert len(before.work(20)) == 3
    worker = Worker(db, slots=9, **limit(rate_limit=changed))
    assert before.claim() == []
    pass_time(db, after)
    db.execute("delete from rate_spends where expires_at < now_us()")
    assert len(worker.work(20)) == starts


def test_a_longer_window_keeps_the_earlier_starts_though_no_run_waits(db):
    admit(db, ["t"])
    assert Worker(db, **tenant(rate_limit="1/minute")).work(1)
    tidy_flows(db)
    worker = Worker(db, **tenant(rate_limit="1/hour"))
    tidy_flows(db)
    pass_time(db, 90)
    db.execute("select sweep_rates('', 10)")
    admit(db, ["t"])
    assert worker.claim() == []


def test_a_rename_keeps_the_limits(db):
    limits = {"rate_limit": "3/minute", **tenant(max_concurrent_runs=1)}
    before = Worker(db, slots=9, **limits)
    first, second = admit(db, ["t", "t"])
    assert before.claim() == [first]
    early = admit(db, ["u"], agent="b")
    db.execute(SQL["record_renames"], {"originals": '{"a": "a", "b": "a"}'})
    worker = Worker(db, slots=9, agent="b", **limits)
    admit(db, ["t", "t"], agent="b")
    assert worker.claim() == early
    assert before.claim(end=[first]) == []
    assert worker.work(9) == [second]


def test_fields_that_come_and_go_strand_no_run(db):
    plain = Worker(db)
    runs = admit(db, [None] * 3) + admit(db, [None] * 6, lane="k") + admit(db, ["t"] * 3)
    assert scalar(db, "select count(turn) from live") == 0
    started = plain.work(1)
    for fields in tenant(max_concurrent_runs=1), {}, {"priority": "tier"}, {}:
        worker = Worker(db, **fields)
        db.execute(
            "select release_workers(array(select id from workers where id <> %s))", [worker.id]
        )
        tidy_flows(db)
        runs += admit(db, ["u"])
        started += worker.work(2)
    assert len(started) == 9
    assert scalar(db, "select count(*) from flows") == 0
    assert sorted(started + Worker(db, **tenant()).work(99)) == sorted(runs)


def test_a_rollback_counts_the_runs_that_started_without_a_cap(db):
    capped = Worker(db, slots=9, **tenant(max_concurrent_runs=1))
    first, second = admit(db, ["t", "t"])
    tidy_flows(db)
    plain = Worker(db, slots=1)
    assert plain.claim() == [first]
    db.execute("update workers set draining = true where id = %s", [plain.id])
    assert capped.claim() == []
    plain.claim(end=[first], room=0)
    assert capped.claim() == [second]


def test_a_woken_run_keeps_its_tenants_slot_for_its_own_deployment(db):
    before = Worker(db, slots=9, **tenant(max_concurrent_runs=1))
    woken, fresh = admit(db, ["t", "t"])
    assert before.claim() == [woken]
    worker = Worker(db, slots=9, **tenant(max_concurrent_runs=1))
    before.claim(wake=[woken], room=0)
    other = admit(db, ["u"])
    assert worker.claim() == other
    assert before.claim() == [woken]
    before.claim(end=[woken])
    assert worker.claim() == [fresh]


def test_a_run_that_leaves_quarantine_gets_its_turn(db):
    worker = Worker(db, **tenant())
    runs = admit(db, ["t"])
    db.execute("update live set quarantine = '[]'")
    assert worker.claim() == []
    tidy_flows(db)
    assert scalar(db, "select release_quarantine(%s, 1, 'release', '{}')", runs)
    assert worker.claim() == runs


def test_a_claim_waits_for_no_holder_of_the_turns(db, settings):
    worker = Worker(db, **tenant())
    runs = admit(db, ["t"])
    for row in "flows", "live":
        with connect(settings) as other, other.transaction():
            other.execute(f"select from {row} for update")
            assert (worker.claim(), worker.left_over) == ([], True)
    assert worker.claim() == runs


def test_runs_that_do_not_fit_one_answer_spend_nothing(db):
    worker = Worker(db, slots=9, rate_limit="2/hour")
    runs = admit(db, [None] * 2)
    db.execute("update journal set body = repeat('x', 17 * 1024 * 1024)")
    assert (worker.claim(), worker.left_over) == (runs[:1], True)
    assert worker.claim() == runs[1:]


def test_a_tenant_is_kept_by_a_digest_and_forgotten_with_its_last_run(db):
    worker = Worker(db, slots=9, **tenant(rate_limit="9/minute"))
    admit(db, ["ana@example.com"] * 3)
    running = worker.claim()
    for table in "turns", "stale_turns", "rates", "rate_spends":
        rows = scalar(db, f"select string_agg(t::text, '') from {table} t")
        assert "ana@" not in rows
    worker.claim(end=running)
    tidy_flows(db)
    assert scalar(db, "select (select count(*) from turns) + count(*) from stale_turns") == 0


def test_the_search_for_a_refused_run_looks_where_the_claim_does(db):
    Worker(db, priority="tier", **tenant())
    admit(db, ["noisy"] * 300)
    late = admit(db, ["noisy"], priority=1) + admit(db, ["vip"])
    assert set(late) <= set(scalar(db, "select array(select first_in_turn('a'))"))


def test_a_run_behind_another_tenant_s_limited_run_waits_for_that_limit(db):
    worker = Worker(db, **tenant(rate_limit="1/hour"))
    admit(db, ["big"])
    assert len(worker.work(1)) == 1
    [first] = admit(db, ["big"])
    admit(db, ["small"], lane=first)
    rows = rows_of(db, "read_unstarted", agents=["a"])
    assert [(row.reason, row.runs) for row in rows] == [("tenant_rate", 2)]
