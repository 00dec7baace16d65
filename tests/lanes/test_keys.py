import json
import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.lanes.keys import DotPath, event_lane_id, lane_id, lone_lane_id
from keylane.lanes.payloads import BadEvent, Payload, kafka_key_text

KAFKA = {"topic": "t", "partition": 0, "offset": 7, "timestamp": 1, "key": "k"}

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def payload(event):
    return Payload(event if isinstance(event, bytes) else event.encode(), KAFKA, 1_000_000)


def key(spelling, path="k"):
    return payload(f'{{"k": {spelling}}}').key_at(DotPath(path))


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("42", ["42", "42.0", "4.2e1", "4200E-2", '"42"']),
        ("0", ["0", "-0", "0.0", "-0.0e5"]),
        ("100", ["100", "100.00", "1e2"]),
        ("-0.5", ["-0.50", "-5e-1"]),
        ("true", ["true", '"true"']),
        ("false", ["false"]),
        ("", ['""']),
        ("9007199254740993", ["9007199254740993", "9007199254740993.0"]),
        ("1" + "0" * 40, ["1" + "0" * 40, "1e40"]),
        ("0.10000000000000000001", ["0.10000000000000000001"]),
        ("1e-999999", ["1e-999999", "10.0e-1000000"]),
        ('{"a":[1,"é"],"b":2}', ['{"b": 2.0, "a": [1e0, "\\u00e9"]}']),
        ("a\0b", ['"a\\u0000b"']),
        (None, ["null"]),
    ],
)
def test_keys_are_compared_as_text(text, spellings):
    assert [key(spelling) for spelling in spellings] == [text] * len(spellings)


@given(st.decimals(-(10**30), 10**30, places=25), st.integers(0, 5))
def test_a_number_has_one_text_and_loses_no_digit(number, zeros):
    text = key(f"{number:f}" + "0" * zeros)
    assert text == key(f"{number:e}")
    assert Decimal(text) == number


@pytest.mark.parametrize(
    ("path", "found"),
    [("k.0.id", "a"), ("k.1.0", "b"), ("k.2", None), ("k.-1", None), ("k.0.id.0", None)],
)
def test_a_numeric_segment_indexes_a_list(path, found):
    assert key('[{"id": "a"}, {"0": "b"}]', path) == found


def test_no_key_is_special_or_too_long():
    keys = ["*", "a:b", "a/b", "", "a", "A", "x" * 500_000, "x" * 500_000 + "y"]
    kinds = (lane_id, event_lane_id, lone_lane_id)
    lanes = {kind(agent, text) for kind in kinds for agent in ("a", "b") for text in keys}
    assert len(lanes) == 3 * 2 * len(keys)
    assert {len(lane) for lane in lanes} == {32}


@given(values, st.sampled_from([None, 2]), st.booleans())
def test_any_json_value_becomes_a_payload(value, indent, ascii_only):
    made = payload(json.dumps(value, indent=indent, ensure_ascii=ascii_only))
    expected = (value if isinstance(value, dict) else {"message": value}) | {"_kafka": KAFKA}
    assert json.loads(made.text) == made.value == expected


@pytest.mark.parametrize("name", ["_kafka", "\\u005fkafka"])
@pytest.mark.parametrize("rest", ["", ', "price": 1.10'])
def test_an_event_cannot_set_its_own_origin(name, rest):
    made = payload(f'{{"{name}": {{"key": "forged"}}{rest}}}')
    assert b"forged" not in made.text
    assert json.loads(made.text)["_kafka"] == KAFKA
    assert made.key_at(DotPath("_kafka.key")) == "k"
    assert (b"1.10" in made.text) == bool(rest)


def test_a_mark_and_white_space_are_dropped():
    assert json.loads(payload(b"\xef\xbb\xbf { }\r\n").text) == {"_kafka": KAFKA}


def test_the_depth_limit_counts_nesting_not_brackets():
    assert payload("[" * 100 + "]" * 100)
    assert payload(json.dumps([[]] * 200 + ["\\", '"' + "[" * 200]))


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (b"", "empty"),
        (b"{'a': 1}", "not JSON"),
        (b'{"a": nan}', "not JSON"),
        (b"{} {}", "not JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b'"\xed\xa0\x80"', "not UTF-8"),
        (b'"\\ud800"', "lone surrogate"),
        (b'{"\\uDC00": 1}', "lone surrogate"),
        (b"1e999", "out of range"),
        (b"9" * 5000, "out of range"),
        (b"[" * 101 + b"]" * 101, "nested more than 100"),
        (b"[" * 400_000 + b"]" * 400_000, "nested more than 100"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b',"a":1}', "nested more than 100"),
        (b" " * 1_000_001, "1,000,001 bytes, and the limit is 1,000,000"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_an_unusable_event_has_a_reason(event, reason):
    with pytest.raises(BadEvent, match=reason):
        payload(event)


def test_binary_kafka_keys_stay_distinct():
    texts = [kafka_key_text(key) for key in (None, b"", "é".encode(), b"\xff", b"\xfe")]
    assert texts == [None, "", "é", "base64:/w==", "base64:/g=="]


def test_a_number_too_large_for_a_float_is_the_highest_or_the_lowest():
    def number(value):
        event = json.dumps({"n": value}).encode()
        return Payload(event, KAFKA, len(event)).number_at(DotPath("n"))

    most = sys.float_info.max
    assert [*map(number, (10**400, "1e400", -(10**400), "-1e400"))] == [most, most, -most, -most]
    assert [*map(number, ("inf", "-Infinity", "nan", True, "2.5"))] == [None] * 4 + [2.5]
