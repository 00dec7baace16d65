"""The lane rules, against a model that keeps each lane as a plain list."""

import random
from collections import Counter
from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st
from lanes.model import Model, Rows, finish, fit, submit

from keylane.messages.commands import Burst, OnConflict

lanes = st.sampled_from("aaab")
TERMS = [
    Burst(debounce=debounce, max_wait=8, restart=restart, max_events=most, max_bytes=30)
    for debounce in (0, 3)
    for restart in (True, False)
    for most in (5, 2, 1)
]
submits = st.tuples(
    st.just("submit"),
    lanes,
    st.sampled_from(["queue", *get_args(OnConflict)]),
    st.sampled_from([None, None, None, "x", "y"]),
    st.sampled_from([None] * len(TERMS) + TERMS),
)
others = st.one_of(
    st.tuples(st.just("finish_any"), st.integers(0, 8)),
    st.tuples(st.just("finish_active"), lanes, st.booleans()),
    st.tuples(st.sampled_from(["restore", "read_ticks"])),
    st.tuples(st.just("wait"), st.integers(0, 12), st.booleans()),
)


@settings(max_examples=300)
@given(st.lists(st.booleans().flatmap(lambda new: submits if new else others), min_size=25))
def test_the_rules_agree_with_the_model(steps):
    model = Model()
    for name, *arguments in steps:
        getattr(model, name)(*arguments)
        model.check_timers()
    model.check_end()


def long_history(chance, deploys):
    """One key under one rule, with retries, cancels, other tenants and perhaps deploys."""
    model, pick = Model(), chance.choice
    rule, terms = pick(["collect", "coalesce"]), pick(TERMS)
    for _ in range(120):
        if deploys and chance.random() < 0.1:
            rule, terms = pick(get_args(OnConflict)), pick([None, *TERMS])
        tenant, size = pick([None] * 15 + ["other"]), pick([2, 2, 2, 9, 20])
        event = pick([None] * 9 + ["x"]), terms, tenant, size, chance.random() > 0.02
        steps = {
            ("submit", "a", rule, *event): 12,
            ("submit", "a", "queue", None): 0.3,
            ("finish_active", "a", chance.random() < 0.8): 7,
            ("finish_any", chance.randrange(4)): 1,
            ("wait", pick([0.4, 1, 2, 4]), chance.random() < 0.7): 8,
            ("read_ticks",): 4,
            ("restore",): 2,
        }
        [(name, *arguments)] = chance.choices(list(steps), list(steps.values()))
        getattr(model, name)(*arguments)
        model.check_timers()
        if not deploys:
            assert all(fit(run.sizes, terms) for run in model.lanes["a"])
    model.check_end()
    return model.happened


def test_long_histories_of_bursts_agree_with_the_model():
    happened = Counter()
    for seed in range(400):
        happened += long_history(random.Random(seed), deploys=seed % 2)
    assert {name for name, times in happened.items() if times >= 20} == {
        "dropped",
        "superseded",
        "collected",
        "restarted under collect",
        "restarted under coalesce",
        "sealed before a restart",
        "started by a tick",
        "started for max_wait",
    }


def test_a_command_costs_the_same_after_many_runs_have_left_the_middle():
    rows = Rows()
    submit(rows, "active", "queue")
    for number in range(2000):
        last = submit(rows, f"run{number}", "coalesce").admit
    assert len(rows.stored) == 2

    rows.touched = 0
    assert finish(rows, "active", 0).release.run_id == last.event.run_id
    assert rows.touched <= 4
