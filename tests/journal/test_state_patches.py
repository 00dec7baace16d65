"""A state's stored form, and the edits between two."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
import pytest

from keylane.engine.state.grafting import graft_keys
from keylane.engine.state.trees import tree_of, value_of
from keylane.journal.state.patches import Edit, amended, edits_between, patched, same

KEYS = ["a", "b", "c", "$", "$:1", "class", 1, (2, "x"), None]
LEAVES = [0, 1, True, 1.0, None, "", "a", "ab", "\0", b"\xff", Decimal("1.10"), (1, [2]), 2**70]
LEAVES += [datetime(2027, 1, 1, tzinfo=UTC), timedelta(1, 2)]


def any_value(rng, depth=3):
    def some():
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(5))]

    def pairs():
        return zip(rng.sample(KEYS, 4), some(), strict=False)

    makers = [
        some,
        lambda: dict(pairs()),
        lambda: OrderedDict(pairs()),
        lambda: defaultdict(list, pairs()),
        lambda: deque(some(), maxlen=4),
        lambda: set(rng.sample(KEYS, 3)),
        lambda: Counter(rng.choices("abc", k=4)),
    ]
    return rng.choice(makers)() if depth and rng.random() < 0.7 else deepcopy(rng.choice(LEAVES))


def mutate(rng, value):
    inner = [*value.values()] if isinstance(value, dict) else [*value]
    inner = [it for it in inner if isinstance(it, dict | list | deque | set)]
    if inner and rng.random() < 0.6:
        mutate(rng, rng.choice(inner))
    elif isinstance(value, set):
        value ^= {rng.choice(KEYS)}
    elif isinstance(value, dict):
        old = value.pop(key := rng.choice(KEYS), None) if rng.random() < 0.5 else None
        if rng.random() < 0.7:
            value[key if old else rng.choice(KEYS)] = old or any_value(rng, 2)
    elif value and rng.random() < 0.5:
        del value[rng.randrange(len(value))]
    elif isinstance(value, list):
        value.insert(rng.randrange(len(value) + 1), any_value(rng, 1))
    else:
        value.append(any_value(rng, 1))


def test_edits_give_exactly_the_changed_value_also_in_the_objects_that_are_held():
    for rng in map(random.Random, range(400)):
        old = {key: any_value(rng) for key in rng.sample(KEYS, 4)}
        new = deepcopy(old)
        for _ in range(rng.randrange(1, 6)):
            mutate(rng, new)
        before, after = tree_of(old), tree_of(new)
        stored = msgspec.json.encode([*edits_between(before, after)])
        result, conflicts = patched(before, msgspec.json.decode(stored, type=list[Edit]))
        assert not conflicts and value_of(result) == new
        assert same(tree_of(value_of(result)), after) and same(before, tree_of(old))
        graft_keys(old, value_of(result), (), ())
        assert same(tree_of(old), after)


def merged(base, one, other):
    base, one, other = map(tree_of, (base, one, other))
    result, conflicts = patched(one, edits_between(base, other))
    return "conflict" if conflicts else value_of(result)


@pytest.mark.parametrize(
    ("base", "one", "other", "both"),
    [
        ({"a": 1, "b": 1}, {"a": 2, "b": 1}, {"a": 1}, {"a": 2}),
        ({}, {"d": {1: 1}}, {"d": {2: 2}}, {"d": {1: 1, 2: 2}}),
        ({"l": [1]}, {"l": [1, 2]}, {"l": [1, 2]}, {"l": [1, 2, 2]}),
        ({"l": [1, 2]}, {"l": [5, 2]}, {"l": [1, 6]}, {"l": [5, 6]}),
        ({"l": [1, 2]}, {"l": [1, 2, 3]}, {"l": []}, {"l": [3]}),
        ({"s": {5}}, {"s": {5, 1}}, {"s": {2}}, {"s": {1, 2}}),
        ({}, {"paid": True}, {"paid": True}, {"paid": True}),
        ({"n": 1}, {"n": 2}, {"n": 2}, "conflict"),
        ({"plan": "free"}, {"plan": "pro"}, {"plan": "pro"}, {"plan": "pro"}),
        ({}, {"sum": "9.99"}, {"sum": "9.99"}, "conflict"),
        ({"until": "2027-01"}, {"until": "2027-02"}, {"until": "2027-02"}, "conflict"),
        ({"last": "INV-1"}, {"last": "INV-2"}, {"last": "INV-2"}, "conflict"),
        ({"a": 1}, {}, {}, {}),
        ({"t": "a"}, {"t": "ab"}, {"t": "ab"}, "conflict"),
        ({"l": [1, 2]}, {"l": [2]}, {"l": [2]}, "conflict"),
        ({}, {"l": [1]}, {"l": [2]}, "conflict"),
        ({"d": {}}, {}, {"d": {"a": 1}}, "conflict"),
        ({"a": 1}, {"a": 2}, {}, "conflict"),
    ],
)
def test_two_changes_both_stand_or_conflict(base, one, other, both):
    assert merged(base, one, other) == both


def test_a_small_change_of_a_large_value_is_small():
    many = list(range(5000))
    for old, new in [
        (many, [*many[1:], 0]),
        (many, [-1, *many]),
        (set(many), {-1, *many}),
        (deque(many, 5000), deque([*many, 0], 5000)),
        (dict.fromkeys(many), dict.fromkeys([*many[1:], 0])),
        ("x" * 5000, "x" * 5001),
    ]:
        edits = [*edits_between(tree_of({"k": old}), tree_of({"k": new}))]
        assert 0 < len(msgspec.json.encode(edits)) < 200


def test_an_amendment_never_takes_back_what_the_second_run_left_alone():
    first = {"n": 2, "id": "a", "d": {"x": 1}}
    assert amended({"n": 1}, first, {"n": 1, "id": "b", "d": {"y": 1}}) == {
        "n": 2,
        "id": "b",
        "d": {"x": 1, "y": 1},
    }
