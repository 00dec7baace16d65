"""The exact form of values, and the digests that tell calls apart."""

from decimal import Decimal

import pytest
from hypothesis import given
from pydantic import SecretStr
from support import value_types as t
from support.value_types import same
from support.values import VALUES

from keylane.errors import StepFailed
from keylane.journal.requests import Request
from keylane.journal.values import decode, encode, pack


def digest(value):
    return Request.of("tool", {"value": value}).digest


@given(VALUES)
def test_a_value_comes_back_equal_and_asks_for_the_same_call(value):
    packed = pack(value, "it")
    decode(packed.json)
    assert same(back := packed.unpack(), value)
    assert digest(back) == digest(value)
    assert same(Request.of("tool", {"value": value}).arguments()["value"], value)


def test_values_that_json_would_confuse_are_different_calls():
    values = ["1", Decimal(1), [1], (1,), {1}, {"1": 1}, {1: 1}, None, float("nan")]
    values += [SecretStr("a"), SecretStr("b"), t.Frozen(1), t.Struct(1), {"content": 1}]
    assert len({digest(value) for value in values}) == len(values)


def test_the_order_of_a_set_or_a_dict_makes_no_other_call():
    assert list({0, 8}) != list({8, 0})
    assert digest([{0, 8}, {1: 1, 2: 2}]) == digest([{8, 0}, {2: 2, 1: 1}])


def test_a_value_that_holds_itself_is_refused():
    (loop := []).append((loop,))
    with pytest.raises(StepFailed, match="it holds itself"):
        pack(loop, "it")


def test_a_long_range_is_not_spelled_out():
    packed = pack([range(10**6)], "it")
    assert (len(packed.json) < 100, packed.unpack()) == (True, [range(10**6)])


@pytest.mark.parametrize("key", [None, True, (1, 2), frozenset([1]), range(2)])
def test_a_key_that_json_lacks_is_named_as_the_cause(key):
    with pytest.raises(StepFailed, match=r"a dict's key is a \w+, which JSON cannot have"):
        encode({"counts": {key: 1}}, "it")
