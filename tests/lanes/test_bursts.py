"""What a key's owner would see of a burst, case by case. The model covers their combinations."""

import pytest
from lanes.model import Rows, finish, submit
from msgspec import structs

from keylane.clock import SECOND
from keylane.lanes import rules
from keylane.messages.commands import Burst
from keylane.messages.dispatch import Interrupt, Release

QUIET = Burst(debounce=2, max_wait=20, max_bytes=10_000)
RESTART = Burst(restart=True, max_wait=30, max_bytes=10_000)
BOTH = pytest.mark.parametrize("rule", ["collect", "coalesce"])


class Key:
    """Times are seconds. Each run is named after the time of its event."""

    def __init__(self, rule, terms, **changes):
        self.rows, self.rule, self.terms = Rows(), rule, structs.replace(terms, **changes)
        self.seqs = {}

    def send(self, at, **fields):
        decision = submit(
            self.rows, str(at), self.rule, burst=self.terms, at=at * SECOND, **{"now": 0} | fields
        )
        self.seqs[str(at)] = decision.admit.seq
        return decision

    def end(self, run_id, at, **options):
        return finish(self.rows, run_id, self.seqs[run_id], at=at * SECOND, **options).release

    def ticks(self, at):
        return [rules.tick(self.rows, tick) for tick in self.rows.wake(at * SECOND)]


@pytest.mark.parametrize(("rule", "started"), [("collect", "1"), ("coalesce", "2")])
def test_an_idle_key_waits_for_quiet(rule, started):
    key = Key(rule, QUIET)
    first, second = key.send(1), key.send(2)
    assert (first.admit.state, first.behind, first.admit.quiet_at) == ("held", None, 3 * SECOND)
    assert (second.append or second.admit).quiet_at == 4 * SECOND
    assert key.ticks(3) == []
    assert key.ticks(4) == [Release(run_id=started)]


def test_a_tick_that_an_event_has_overtaken_starts_nothing():
    key = Key("collect", QUIET)
    key.send(1)
    [tick] = key.rows.wake(3 * SECOND)
    key.send(2)
    assert rules.tick(key.rows, tick) is None
    assert key.ticks(4) == [Release(run_id="1")]


def test_a_backlog_falls_into_the_bursts_in_which_it_was_written():
    key, much_later = Key("collect", QUIET), 86_400 * SECOND
    decisions = [key.send(at, now=much_later) for at in (1, 2, 3, 60, 61)]
    assert [it.append and it.append.run_id for it in decisions] == [None, "1", "1", None, "60"]
    assert [it.then for it in decisions] == [(), (), (), (Release(run_id="1"),), ()]


@BOTH
def test_a_steady_stream_gets_a_run_at_max_wait_and_does_not_restart_it(rule):
    key = Key(rule, QUIET, restart=True)
    decided = {at: then for at in range(1, 30) if (then := key.send(at).then)}
    assert decided == {21: (Release(run_id="1" if rule == "collect" else "20"),)}


@BOTH
def test_restarts_stop_at_max_wait(rule):
    key, at = Key(rule, RESTART), 1
    key.send(at)
    while key.send(at := at + 1).then == (Interrupt(run_id=str(at - 1), by=str(at), at=0),):
        release = key.end(str(at - 1), at, restarted=True)
        assert release == Release(run_id=str(at), restarts=str(at - 1))
    assert at == 31


@BOTH
def test_a_slow_run_is_restarted_once_and_one_that_refuses_is_followed_as_usual(rule):
    key = Key(rule, RESTART)
    key.send(1)
    assert key.send(100).then == (Interrupt(run_id="1", by="100", at=0),)
    assert key.end("1", 100, restarted=True) == Release(run_id="100", restarts="1")
    assert key.send(101).then == ()
    assert key.end("100", 102) == Release(run_id="101")
    assert key.send(103).then == (Interrupt(run_id="101", by="103", at=0),)
    assert key.end("101", 104) == Release(run_id="103")


@pytest.mark.parametrize("limit", [{"max_events": 3}, {"max_bytes": 6}])
def test_restarts_carry_no_more_than_a_run_may_have(limit):
    key = Key("collect", RESTART, **limit)
    key.send(1)
    assert key.send(2).then
    assert key.send(3).append
    further = key.send(4)
    assert (further.append, further.then) == (None, ())
    assert key.end("1", 5, restarted=True) == Release(run_id="2", restarts="1")
    assert key.send(6).then == ()


@BOTH
def test_another_tenants_event_neither_joins_nor_replaces_nor_restarts(rule):
    key = Key(rule, RESTART)
    key.send(1, tenant="a")
    assert key.send(2, tenant="b").then == ()
    third = key.send(3, tenant="a")
    assert (third.dismissal, third.then) == (None, (Release(run_id="2"),))


@BOTH
@pytest.mark.parametrize("deployed", ["queue", "drop"])
def test_a_deploy_that_ends_debounce_ends_a_wait_for_quiet(rule, deployed):
    key = Key(rule, QUIET, debounce=3000, max_wait=30_000)
    key.send(1)
    assert submit(key.rows, "retry", "queue", at=2 * SECOND, retry_of="old").then == ()
    assert submit(key.rows, "new", deployed, at=3 * SECOND).then == (Release(run_id="1"),)


def test_an_event_with_no_key_starts_at_once_and_still_has_its_list():
    admit = Key("collect", QUIET).send(1, key=None).admit
    assert (admit.state, admit.collects) == ("ready", True)


def test_a_flood_costs_the_same_for_each_event():
    key, costs = Key("collect", QUIET, max_wait=10**6), set()
    for at in range(1, 20_001):
        key.rows.touched = 0
        key.send(at)
        costs.add(key.rows.touched)
    assert max(costs) <= 4
    assert len(key.rows.stored) == 200
    assert max(map(len, key.rows.stored.values())) < 200
