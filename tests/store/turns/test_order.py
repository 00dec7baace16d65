"""Whose run takes the next slot."""

from store.turns.queues import Worker, admit, pass_time, tenant, tenants_of


def test_tenants_go_in_rounds_and_a_newcomer_takes_the_next_slot(db):
    worker = Worker(db, **tenant())
    noisy = admit(db, ["noisy"] * 120)
    assert worker.work(12) == noisy[:12]
    pass_time(db, 60)
    for _ in range(12):  # whichever start it is, however long the others have waited
        running = worker.claim()
        vip = admit(db, ["vip"])
        assert worker.work(1, running) == vip
    admit(db, ["b", "b", None, None])
    order = tenants_of(worker.work(6))
    assert sorted(order[:3]) == sorted(order[3:]) == ["None", "b", "noisy"]


def test_a_tenant_with_one_lane_is_no_newcomer_each_time(db):
    worker = Worker(db, **tenant())
    admit(db, ["chain"] * 4, lane="k")
    admit(db, ["other"] * 4)
    assert tenants_of(worker.work(8)) in (["chain", "other"] * 4, ["other", "chain"] * 4)


def test_priority_orders_lanes_and_not_the_runs_of_one(db):
    worker = Worker(db, priority="tier")
    low, usual = admit(db, [None], priority=-1), admit(db, [None])
    first, second = admit(db, [None], 1, lane="k"), admit(db, [None], 9, lane="k")
    high = admit(db, [None], priority=2.5)
    assert worker.work(9) == high + first + second + usual + low


def test_priority_orders_a_round_and_gives_no_second_turn_in_it(db):
    worker = Worker(db, priority="tier", **tenant())
    admit(db, ["free"] * 2)
    admit(db, ["gold"] * 2, priority=5)
    assert tenants_of(worker.work(4)) == ["gold", "free", "gold", "free"]


def test_a_higher_priority_goes_before_woken_runs_and_an_equal_one_after(db):
    worker = Worker(db, priority="tier")
    woken, fresh = admit(db, [None]), admit(db, [None])
    assert worker.claim() == woken
    vip = admit(db, [None], priority=1)
    assert worker.claim(wake=woken) == vip
    assert worker.work(2, vip) == woken + fresh


def test_every_tenth_start_goes_to_a_run_that_was_passed_over(db):
    worker = Worker(db, priority="tier")
    low = admit(db, [None] * 2)
    admit(db, [None] * 50, priority=1)
    assert set(low).isdisjoint(worker.work(15))
    pass_time(db, 10)
    assert worker.work(20)[9::10] == low


def test_endless_newcomers_do_not_keep_a_round_open_for_ever(db):
    worker = Worker(db, **tenant())
    old = admit(db, ["old"] * 2)
    assert worker.work(1) == old[:1]
    admit(db, [f"new{n}" for n in range(30)])
    pass_time(db, 10)
    assert worker.work(10)[9] == old[1]


def test_a_limited_tenant_does_not_starve_its_own_low_priority(db):
    worker = Worker(db, priority="tier", **tenant(rate_limit="1/minute"))
    [low] = admit(db, ["t"])
    admit(db, ["t"] * 30, priority=1)
    started = []
    for n in range(10):
        pass_time(db, 60)
        admit(db, [f"other{n}"])
        started += worker.work(9)
    assert low in started
