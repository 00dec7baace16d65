import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.receipts import NOON, receipt

from keylane.health.report import judge
from keylane.messages.reading import BadReceipt, read_receipt
from keylane.messages.receipts import receipt_key, split_key


def raw(kind="heartbeat", **fields):
    return json.dumps(receipt(kind, **fields)).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "empty"),
        (b"{", "not JSON"),
        (raw().replace(b'"w"', b'"\xff"'), "not JSON"),
        (raw(run_id="\ud800"), "not JSON"),
        (b'{"x":' + b"[" * 16_000, "not JSON"),
        (b"[]", "Expected `object`"),
        (raw(padding="x" * 16_384), "the limit is 16384"),
        (raw(v=2), "$.v"),
        (raw("pulse"), "$.kind"),
        (raw("x" * 9000), "$.kind"),
        (raw(run_id=""), "$.run_id"),
        (raw(at="2026-01-15T12:00:00"), "timezone"),
        (raw(at="0001-01-01T00:00:00+14:00"), "`at` is out of range"),
        (raw("status", status="running", deadline="9999-12-31T23:59:59-14:00"), "`deadline`"),
        (raw("status", status="running", stuck_after=0), "$.stuck_after"),
        (raw("status", status="running", heartbeat_timeout=1e300), "$.heartbeat_timeout"),
        (raw("progress", milestone="m", value=2**70), "$.value"),
        (raw("progress", milestone="m", value=float("nan")), "not JSON"),
        (raw("deliverable", check="c", passed="yes", method="judged"), "$.passed"),
        (raw("deliverable", check="c", passed=True, method="judged", confidence=9), "$.confidence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_receipt_is_refused_with_its_cause(data, cause):
    with pytest.raises(BadReceipt) as refusal:
        read_receipt(data)
    assert cause in str(refusal.value)
    assert len(str(refusal.value)) < 300


@given(st.datetimes(), st.datetimes(), st.floats(), st.sampled_from(["Z", "+14:00", "-12:00"]))
def test_whatever_is_accepted_can_be_judged(at, deadline, seconds, zone):
    times = {"at": at.isoformat() + zone, "deadline": deadline.isoformat() + zone}
    with suppress(BadReceipt):
        accepted = read_receipt(raw("status", status="running", stuck_after=seconds, **times))
        assert judge([accepted], NOON)[0].verdict in ("working", "stuck")


def test_zones_and_unknown_fields_make_no_difference():
    assert read_receipt(raw(at="2026-01-15T13:00:00+01:00", __faust={})) == read_receipt(raw())


def test_long_names_are_shortened_and_stay_apart():
    a, b = (read_receipt(raw("progress", milestone="x" * 900 + end, value=1)) for end in "ab")
    assert a.milestone != b.milestone
    assert len(a.milestone) == 256


@given(st.text("a/%2F5", min_size=1), st.text("a/%2F5", min_size=1))
def test_a_key_names_one_run(workflow_id, run_id):
    assert split_key(receipt_key(workflow_id, run_id).decode()) == (workflow_id, run_id)
