"""Whose an unreadable event is, and the dates that an erasure reports."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.system import write_files

from keylane.operations.erasure.letters import is_named_in
from keylane.operations.erasure.topics import wait_for
from keylane.project.loader import load_project
from keylane.project.plan import plan
from keylane.settings import settings_from
from keylane.worker.fast_path import supports

DAY = 86_400_000


@pytest.mark.parametrize(
    ("event", "key", "path", "theirs"),
    [
        ('{"customer": 42, "text": ', None, "customer", True),
        ('{"customer": "42",}', None, "customer", True),
        ("{'customer': '42'}", None, "customer", True),
        ("customer=42&text=hello", None, "customer", True),
        ('{"customer": 7, "order": 42,', "42", "customer", False),
        ('{"order": {"id": 42}, "customer": {"id": 7},', None, "customer.id", False),
        ('{"customer": {"id": 42.0}, "order": {"id": 7},', None, "customer.id", True),
        ('{"customer": 420,', None, "customer", False),
        ('{"customer":{"address":{"id":42},"id":7},', None, "customer.id", False),
        ('{"customer":{"address":{"id":3},"id":42},', None, "customer.id", True),
        ('{"order":{"id":42},"customer":{"name":"Bo","id":7', "42", "customer.id", False),
        ('{"order":{"id":42},"customer":{"name":"Bo","id":4', "42", "customer.id", True),
        ('{"order":{"id":42},"cust', None, "customer.id", False),
        ('{"customer":{"id":7}}\n{"customer":{"id":42}}', None, "customer.id", True),
        ('{"people":[{"id":42}],', None, "people.0.id", True),
        ("customer=7,total=42.50,time=12:42:01", "13", "customer.id", False),
        ("at 12:42:01 on 1/42/3", None, "customer", False),
        ("call customer 42.", None, "customer", True),
        ("142 42.5 order-42 42@example.com", None, "customer", False),
        ("hello", "42", "customer", True),
        ("customer 42", "7", "_kafka.key", False),
    ],
)
def test_an_unreadable_event_is_theirs_if_it_names_them(event, key, path, theirs):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        assert is_named_in(event.encode(encoding), key, [path], frozenset({"42"})) is theirs


@given(st.text(min_size=1), st.text(min_size=1), st.booleans())
def test_the_field_decides_whatever_else_a_broken_event_holds(person, other, escaped):
    event = json.dumps({"who": person, "about": [other]}, ensure_ascii=escaped)[:-1].encode()
    assert is_named_in(event, other, ["who"], frozenset({person}))
    assert is_named_in(event, other, ["who"], frozenset({other})) == (person == other)


@pytest.mark.parametrize(
    ("name", "policy", "setting", "days", "advice"),
    [
        ("results", "delete", {"retention.ms": 30 * DAY}, 31, "retention"),
        ("results", "delete", {"retention.ms": -1}, None, "set its retention.ms"),
        ("dead-letters", "delete", {"retention.ms": -1}, None, "keylane dead-letters expire"),
        ("evidence", "compact", {"max.compaction.lag.ms": 2 * DAY}, 3, "compaction"),
        ("evidence", "compact", {"max.compaction.lag.ms": 2**63 - 1}, None, "compaction.lag"),
        ("dispatch", "delete", {"retention.ms": -1}, 30, "older run"),
        ("commands", "delete", {"retention.ms": -1}, 0, "handled"),
    ],
)
def test_a_topics_date_follows_its_settings(tmp_path, name, policy, setting, days, advice):
    config = {"cleanup.policy": policy, "segment.ms": DAY} | setting
    wait = wait_for(settings_from({}, tmp_path), name, {k: str(v) for k, v in config.items()}, 0)
    waited = wait.until and (wait.until - datetime.fromtimestamp(0, UTC)) // timedelta(days=1)
    assert (waited, advice in wait.note) == (days, True)


def test_a_subject_changes_no_plan_and_keeps_the_fast_path(tmp_path):
    agent = "name: a\ndescription: d\ntype: tool\ntool_name: t.f"
    write_files(tmp_path, {"agents/a.yaml": agent, "tools/t.py": "def f(payload): ..."})
    before = load_project(tmp_path).agents["a"]
    write_files(tmp_path, {"agents/_defaults.yaml": "subject: customer.id"})
    after = load_project(tmp_path).agents["a"]
    assert (after.spec.subject, plan(after), supports(after)) == ("customer.id", plan(before), True)
