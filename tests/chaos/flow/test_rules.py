"""The rules of flow control pass a faultless history, and catch a planted fault of each kind."""

import pytest
from chaos.agents import FLOW
from chaos.checker import History, check, exercised
from chaos.records import SECOND, Call, Event, Handed, Outage, Records, Request, Result, Source
from msgspec.structs import replace


def at(seconds):
    return int((100 + seconds) * SECOND)


class Story:
    """Times are seconds. A run's id is `agent/key/n`."""

    def __init__(self):
        self.records = Records()

    def send(self, agent, key, n, sent, pointer=None, **fields):
        """Its run completes, unless it has a pointer: the field's name, and the other run's `n`."""
        run_id, source = f"{agent}/{key}/{n}", Source(agent, 0, len(self.records.events))
        event = self.records.events[source] = Event(key, n, None, agent, sent=at(sent), **fields)
        result = Result(run_id, agent, "completed", source, n, {}, tenant=event.tenant)
        self.records.results.append(result)
        self.end(run_id, pointer)
        return run_id

    def end(self, run_id, pointer=None, output=None):
        result = self.result(run_id)
        result.status, result.context = "cancelled" if pointer else "completed", {}
        if pointer:
            result.output = None
            result.context = {pointer[0]: f"{run_id.rpartition('/')[0]}/{pointer[1]}"}
        elif output is not None:
            result.output = output
        self.records.verdicts[run_id] = ["cancelled" if pointer else "unverified"]

    def begin(self, run_id, began, *events, **fields):
        agent, key, _ = run_id.split("/")
        self.records.handed.append(
            Handed(at(began), run_id, agent, key, events, events[-1], **fields)
        )
        if self.result(run_id).status == "completed":
            self.result(run_id).output = events[-1]

    def call(self, run_id, began, step=None, n=None, lasts=0.01):
        agent, key, own = run_id.split("/")
        n, step = int(own) if n is None else n, step or FLOW[agent].steps[0]
        where = f"{run_id}/{step}/{n}", run_id, agent, key, n, step
        self.records.calls.append(Call(1, at(began), *where, at(began + lasts), True))

    def answer(self, run_id, began, *events):
        self.begin(run_id, began, *events)
        self.call(run_id, began, n=events[-1])

    def result(self, run_id):
        return next(result for result in self.records.results if result.run_id == run_id)

    def event(self, run_id):
        return self.records.events[self.result(run_id).source]

    def handed(self, run_id):
        return next(each for each in self.records.handed if each.run_id == run_id)

    def calls(self, run_id):
        return [call for call in self.records.calls if call.run_id == run_id]

    def kinds(self):
        return set(check(self.records))


def collected(s):
    """A full run, a further one, and one for another tenant."""
    for n, into in enumerate((None, 0, 0, None, None)):
        pointer = None if into is None else ("collected_into", into)
        s.send("collect", "k", n, 0, pointer, tenant="other" if n == 4 else "own")
    for n, events in ((0, (0, 1, 2)), (3, (3,)), (4, (4,))):
        s.answer(f"collect/k/{n}", 1 + n, *events)


def debounced(s):
    """Two events and quiet, and then a stream that `max_wait` cuts after its ninth."""
    times = [0, 0.2, *(10 + step / 2 for step in range(10))]
    for began, events in ((1.7, range(2)), (14, range(2, 11)), (16, range(11, 12))):
        first, last = events[0], events[-1]
        for n in events:
            s.send("quiet-collect", "k", n, times[n], n > first and ("collected_into", first))
            s.send("quiet-coalesce", "k", n, times[n], n < last and ("superseded_by", n + 1))
        s.answer(f"quiet-collect/k/{first}", began, *events)
        s.answer(f"quiet-coalesce/k/{last}", began, last)


def restarted(s):
    """The first run has made its write when the second event stops it."""
    for agent in ("restart-collect", "restart-coalesce", "chat"):
        old = s.send(agent, "k", 0, 0, ("restarted_by", 1), pays=True)
        new = s.send(agent, "k", 1, 1, pays=True)
        s.records.listed[new] = at(1.1)
        s.answer(old, 0.5, 0)
        s.begin(new, 2, *((1,) if agent == "restart-coalesce" else (0, 1)), receipts={0})
        s.call(new, 2)
        if agent != "chat":
            s.call(new, 3, "read_only")
    s.records.approvals.append(("k", 0, False))


def rated(s):
    """Both windows are full twice: the tenant's with three, and the agent's with five."""
    for n in range(10):
        s.call(s.send("rated", f"k{n}", 0, 0, tenant="aaabb"[n % 5]), 0.1 + 2 * (n // 5))


def capped(s):
    for n, began in enumerate((1, 1, 1, 3)):
        s.call(s.send("capped", f"k{n}", 0, 0, tenant="aaba"[n]), began, lasts=1)


def ask(s, agent, key, read, wrote, asked, refused=False):
    run_id = s.send(agent, key, 0, 0)
    s.call(run_id, read, "read_only")
    s.call(run_id, wrote, "undeclared")
    s.records.requests.append(Request(at(asked), agent, key, 0, True, refused))
    if refused:
        s.records.requests.append(Request(at(asked + 0.1), agent, key, 0, False))


def shared(s):
    """Two agents fill the tool's window and the provider's. Later one is refused."""
    for n, agent in enumerate(("falls-back", "holds-on") * 3):
        ask(s, agent, f"k{n}", 0, 0.1 + 2 * (n // 4), 0.2 + 2 * (n // 3))
    ask(s, "falls-back", "refused", 10, 10.1, 10.2, refused=True)
    ask(s, "holds-on", "held", 10, 11, 14.2)


def queue_up(s, agent, noise, place, **fields):
    """One run comes after that many noisy ones, and starts in that place. Each takes a second."""
    tenant = "noisy" if FLOW[agent].tenants else None
    runs = [s.send(agent, f"k{n}", 0, 0, tenant=tenant, priority=1) for n in range(noise)]
    runs.insert(place, late := s.send(agent, "late", 0, 0.1, **{"tenant": tenant} | fields))
    s.records.listed[late] = at(0.2)
    for n, run_id in enumerate(runs):
        s.call(run_id, 1 + n)


def turn(s, place=1):
    queue_up(s, "turns", 8, place, tenant="quiet")


def rank(s, place=1):
    queue_up(s, "ranks", 8, place, priority=5)


def aged(s, place=20):
    """The low run is older than all that pass it."""
    queue_up(s, "ranks", 30, place)
    for n in range(30):
        s.event(f"ranks/k{n}/0").sent = at(0.5 if n < place else 0)


SCENES = {
    collected: {"collect collect", "collect max_events"},
    debounced: {"quiet-collect collect"}
    | {f"quiet-{a} {b}" for a in ("collect", "coalesce") for b in ("debounce", "max_wait")},
    restarted: {"restart-coalesce restart", "chat repeat"}
    | {
        f"{agent} {mode}"
        for agent in ("restart-collect", "chat")
        for mode in ("collect", "restart", "carried write")
    },
    rated: {"agent_rate", "tenant_rate"},
    capped: {"tenant_cap"},
    shared: {"tool_rate", "provider_rate", "hold"},
    turn: {"turns"},
    rank: {"priority"},
    aged: {"ageing"},
}


def told(scene, *arguments):
    scene(story := Story(), *arguments)
    return story


@pytest.mark.parametrize("scene", SCENES)
def test_a_faultless_scene_passes_and_exercises_only_its_own_modes(scene):
    records = told(scene).records
    assert check(records) == {}
    assert {mode for mode, count in exercised(History(records)).items() if count} == SCENES[scene]


def test_with_no_load_every_mode_is_reported_as_unused():
    assert exercised(History(Records())) == dict.fromkeys(set().union(*SCENES.values()), 0)


FAULTS = []


def fault(scene, *kinds):
    def note(plant):
        FAULTS.append(pytest.param(scene, plant, set(kinds), id=plant.__name__))

    return note


@fault(collected, "not_handled", "wrong_pointer", "wrong_events")
def leave_out_the_middle_event(s):
    s.handed("collect/k/0").events = 0, 2


@fault(collected, "wrong_events")
def swap_two_events(s):
    s.handed("collect/k/0").events = 1, 0, 2


@fault(collected, "wrong_events")
def add_an_event_after_the_start(s):
    s.records.handed.append(replace(s.handed("collect/k/0"), at=at(9), events=(0, 1), newest=1))


@fault(collected, "wrong_events")
def begin_a_run_that_has_no_result(s):
    s.records.handed.append(replace(s.handed("collect/k/0"), run_id="unknown"))


@fault(collected, "handled_twice")
def hand_an_event_to_two_runs(s):
    s.handed("collect/k/3").events = 2, 3


@fault(collected, "too_many_events")
def overfill_a_run(s):
    for n in range(4):
        s.send("collect", "full", n, 0, n and ("collected_into", 0))
    s.answer("collect/full/0", 1, 0, 1, 2, 3)


@fault(collected, "tenants_mixed")
def collect_another_tenants_event(s):
    s.event("collect/k/1").tenant = s.result("collect/k/1").tenant = "other"


@fault(collected, "wrong_result")
def lose_a_results_tenant(s):
    s.result("collect/k/1").tenant = None


@fault(collected, "wrong_result")
def answer_with_the_oldest_payload(s):
    s.result("collect/k/0").output = 0


@fault(collected, "rule_broken")
def leave_out_the_pointer(s):
    s.result("collect/k/1").context = {}


@fault(debounced, "wrong_pointer")
def point_to_another_run(s):
    s.end("quiet-collect/k/3", ("collected_into", 0))


@fault(collected, "order")
def start_the_further_run_first(s):
    s.handed("collect/k/3").at = at(0.5)


@fault(collected, "overlap")
def start_during_the_last_runs_write(s):
    s.calls("collect/k/0")[0].ended = at(4.005)


@fault(collected, "effect_lost")
def complete_without_the_write(s):
    s.calls("collect/k/3")[0].done = False


@fault(debounced, "started_early")
def count_the_quiet_from_the_first_event(s):
    s.handed("quiet-collect/k/0").at = at(1.5)


@fault(debounced, "started_early")
def start_before_max_wait(s):
    s.handed("quiet-coalesce/k/10").at = at(13.9)


@fault(restarted, "effect_twice")
def repeat_the_interrupted_runs_write(s):
    s.call("restart-collect/k/1", 2.5, n=0)


@fault(restarted, "not_handled", "wrong_pointer")
def drop_the_interrupted_runs_event(s):
    s.handed("restart-collect/k/1").events = (1,)


@fault(restarted, "effect_lost")
def reuse_another_events_stored_result(s):
    s.records.calls.remove(s.calls("restart-coalesce/k/1")[0])


@fault(restarted, "not_shown")
def hide_the_refund_from_the_model(s):
    s.handed("chat/k/1").receipts = frozenset()


@fault(restarted, "handlers_ran")
def run_the_cancel_handler(s):
    s.call("restart-collect/k/0", 1.5, "handler")


@fault(restarted, "rule_broken")
def restart_as_a_retry(s):
    s.result("chat/k/1").context = {"retry_of": "chat/k/0"}


@fault(restarted, "stale_answer")
def publish_a_restarted_runs_output(s):
    s.result("chat/k/0").output = 0


def ignore_the_interrupt(s, ended=2.7):
    for call in s.calls("restart-coalesce/k/1"):
        call.began, call.ended = call.began + SECOND, call.ended + SECOND
    s.end("restart-coalesce/k/0", output=0)
    s.call("restart-coalesce/k/0", ended - 0.01, "read_only")


fault(restarted, "stale_answer")(ignore_the_interrupt)


@fault(restarted, "stale_answer")
def publish_a_models_stale_reply(s):
    s.end("chat/k/0", output=0)
    s.handed("chat/k/0").answered, s.handed("chat/k/1").events = at(2.7), (1,)


def restart_again_and_again(s, times=(4, 7)):
    for n, sent in enumerate(times, 2):
        s.end(f"restart-coalesce/k/{n - 1}", ("restarted_by", n))
        s.answer(s.send("restart-coalesce", "k", n, sent), sent + 0.5, n)


fault(restarted, "starved")(restart_again_and_again)


@fault(rated, "rate_exceeded")
def start_a_sixth_in_the_agents_window(s):
    s.call(s.send("rated", "more", 0, 0, tenant="c"), 1.9)


@fault(rated, "rate_exceeded")
def start_a_fourth_in_a_tenants_window(s):
    s.event("rated/k3/0").tenant = s.result("rated/k3/0").tenant = "a"


@fault(rated, "rate_exceeded")
def fill_a_window_that_straddles_two_others(s):
    for n in range(6):
        sent = 19.9 + n / 25
        s.call(s.send("rated", f"late{n}", 0, sent, tenant=str(n)), sent)


@fault(shared, "rate_exceeded")
def make_a_fifth_call_in_the_tools_window(s):
    call = s.calls("falls-back/k4/0")[1]
    call.began, call.ended = at(1.9), at(1.91)


@fault(shared, "rate_exceeded")
def make_a_fourth_request_in_the_providers_window(s):
    s.records.requests[3].at = at(1.9)


@fault(shared, "hold_broken")
def ask_during_another_runs_retry_after(s):
    s.records.requests[-1].at = at(14)


@fault(capped, "tenant_cap_exceeded")
def give_a_tenant_a_third_slot(s):
    s.calls("capped/k3/0")[0].began = at(1.5)


@pytest.mark.parametrize(("scene", "plant", "kinds"), FAULTS)
def test_a_planted_fault_is_caught(scene, plant, kinds):
    plant(story := told(scene))
    assert story.kinds() == kinds


@pytest.mark.parametrize(
    ("scene", "last", "kind"),
    [(turn, 4, "turn_missed"), (rank, 2, "priority_ignored"), (aged, 23, "starved")],
)
def test_how_long_a_ready_run_may_be_passed_over(scene, last, kind):
    assert told(scene, last).kinds() == set()
    assert told(scene, last + 1).kinds() == {kind}


def test_a_run_may_complete_if_the_next_event_came_too_late_or_it_waited_for_a_person():
    ignore_the_interrupt(story := told(restarted), ended=2.5)
    assert story.kinds() == set()
    ignore_the_interrupt(story := told(restarted))
    story.records.attended.add("restart-coalesce/k/0")
    assert story.kinds() == set()


@pytest.mark.parametrize(("ended", "kinds"), [(-1.8, set()), (-2, {"stale_answer"})])
def test_only_an_outage_within_a_lease_excuses_a_stale_answer(ended, kinds):
    ignore_the_interrupt(story := told(restarted))
    story.records.outages.append(Outage(0, at(-5), at(ended)))
    assert story.kinds() == kinds


def test_restarts_may_go_on_until_max_wait():
    restart_again_and_again(story := told(restarted), times=(4, 5.9))
    assert story.kinds() == set()


def test_a_restore_forgets_what_a_limit_had_spent():
    story = told(rated)
    story.call(story.send("rated", "more", 0, 0, tenant="c"), 1.9)
    story.records.restores += at(1), at(2)
    assert story.kinds() == set()
