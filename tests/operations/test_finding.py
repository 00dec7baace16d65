"""Filters, causes and previews, on runs that are written straight into the tables."""

import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane import clock
from keylane.clock import SECOND, to_datetime
from keylane.errors import Conflict, NotFound, UsageError
from keylane.ids import first_id_at
from keylane.journal.changes import as_text
from keylane.lanes.keys import lane_id, tenant_name
from keylane.messages.runs import TenantCost
from keylane.operations.bulk import previews
from keylane.operations.finding import older_runs
from keylane.operations.finding.counts import list_costs, list_failures
from keylane.operations.finding.filters import RunFilter, typed_filter
from keylane.operations.finding.matching import Matching
from keylane.operations.runs import list_runs
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.times import parse_time

START = clock.now() - 86400 * SECOND
ERRORS = ["100% full", "1000 full", "a_b", "axb", 'say "no"\nthen', "C:\\new", "nul\0 Here"]


@pytest.fixture
def db(settings):
    migrate(settings)
    with connect(settings) as db:
        db.execute("insert into deployments values ('d1', 0)")
        db.execute(
            "insert into deployed_agents values ('d1', 'ship', 1, ''), ('d1', 'bill', 1, '')"
        )
        yield db


def add(db, number, status="failed", agent="ship", key="k", late=0, **columns):
    """`late`: by how many seconds the run came after the time in its id."""
    at = START + number * 30 * SECOND
    row = {"run_id": f"{first_id_at(at - late * SECOND)}{number:018x}", "created_at": at}
    row |= {"agent": agent, "lane": lane_id(agent, key), "key": as_text(key)}
    if status in ("queued", "running"):
        row |= {"seq": number, "state": status}
        row |= {"owner": 1, "started_at": at} if status == "running" else {}
    else:
        row |= {"status": status, "started_at": at, "ended_at": at + 1, "deployment": ""}
    row |= columns | {it: as_text(columns[it]) for it in ("error", "tenant") if columns.get(it)}
    table, places = "live" if "seq" in row else "ended", ", ".join(["%s"] * len(row))
    db.execute(f"insert into {table} ({', '.join(row)}) values ({places})", list(row.values()))
    return row["run_id"]


def ids(db, **typed):
    return [run.run_id for run in Matching(db, typed_filter(typed)).newest(1000)]


def test_any_filters_together_find_and_count_what_each_says(db):
    pick, runs = random.Random(7).choice, []
    for number in range(300):
        status = pick(["queued", "running", "completed", "failed", "failed", "cancelled"])
        run = {"status": status, "agent": pick(["ship", "bill"]), "key": pick("abc")}
        run |= {"tenant": pick([None, "acme", "o'hara %"])}
        run |= {} if status == "queued" else {"deployment": pick(["d1", "d2"])}
        if status == "failed":
            run |= {"error": pick(ERRORS), "resolved_by": pick([None, None, "r"])}
        run_id = add(db, number, late=pick([0] * 20 + [60, 5000, -5000]), **run)
        runs.append(run | {"run_id": run_id, "at": to_datetime(START + number * 30 * SECOND)})
    holds = {
        "error": lambda run, text: text.lower() in run.get("error", "").lower(),
        "since": lambda run, at: run["at"] >= at,
        "until": lambda run, at: run["at"] < at,
        "unresolved": lambda run, _: run["status"] == "failed" and not run["resolved_by"],
    }
    values = {name: sorted({run[name] for run in runs}) for name in ("agent", "status", "key")}
    values |= {"deployment": ["d1", "d2"], "unresolved": [True], "tenant": ["acme", "o'hara %"]}
    values |= {"error": ["0%", "a_b", '"', '"\nt', "\\n", "nthen", "here", "full", "%"]}
    values |= dict.fromkeys(("since", "until"), tuple(run["at"] for run in runs))
    for _ in range(150):
        wanted = {name: pick(each) for name, each in values.items() if pick([1, 0, 0, 0])}
        expected = [
            run["run_id"]
            for run in runs
            if all(
                holds[name](run, value) if name in holds else run.get(name) == value
                for name, value in wanted.items()
            )
        ]
        matching, found = Matching(db, RunFilter(**wanted)), []
        while page := matching.newest(40, found[-1] if found else None):
            found += [run.run_id for run in page]
        assert found == sorted(expected, reverse=True), wanted
        assert (matching.count(), matching.count(5)) == (len(found), min(5, len(found))), wanted


def test_a_tenant_is_found_as_its_event_had_it_or_as_it_is_shown(db):
    names = ["acme", " acme", "nul\0", "é" * 300, "é" * 301]
    runs = [add(db, n, error="no", tenant=tenant_name(name)) for n, name in enumerate(names)]
    for name, run_id in zip(names, runs, strict=True):
        [found] = list_runs(db, tenant=name)
        assert [found.run_id] == [run_id] == ids(db, tenant=found.tenant)
        assert list_failures(db, tenant=name).runs == 1
    assert ids(db, tenant="acme\t") == runs[:1]
    assert previews.dry_run(db, typed_filter({"tenant": ""}, to_act=True), "retry").matched == 0
    with pytest.raises(UsageError, match="not valid Unicode"):
        ids(db, tenant="\udcff")


def test_costs_add_up_by_tenant(db):
    add(db, 1, tenant="acme", used="{10,1,0.1,0}")
    add(db, 2, "completed", agent="bill", tenant="acme", used="{20,2,0.2,3}")
    add(db, 3, "cancelled", used="{5,5,1e-7,0}")
    add(db, 4, tenant="plain")
    acme, nobody = TenantCost("acme", 2, 30, 3, 0.3, 3), TenantCost(None, 1, 5, 5, 1e-7, 0)
    assert list_costs(db, RunFilter()) == ([acme, nobody], 2)
    assert list_costs(db, RunFilter(), offset=1) == ([nobody], 2)
    assert list_costs(db, RunFilter(tenant="plain")) == ([], 0)
    second = ([TenantCost("acme", 1, 20, 2, 0.2, 3)], 1)
    since, until = (to_datetime(START + seconds * SECOND) for seconds in (45, 75))
    assert list_costs(db, RunFilter(since=since, until=until)) == second
    assert list_costs(db, RunFilter(agent="bill")) == second


def test_unresolved_runs_include_those_whose_verdict_needs_a_person(db):
    expected = [add(db, 0)]
    for number, (status, verdict, seen, columns, listed) in enumerate([
        ("failed", "uncertain_effect", False, {}, True),
        ("completed", "false_success", False, {}, True),
        ("running", "stuck", False, {}, True),
        ("running", "stuck", True, {}, False),
        ("completed", "false_success", False, {"resolved_by": "r"}, False),
        ("completed", "healthy_complete", False, {}, False),
    ], 1):  # fmt: skip
        run_id = add(db, number, status, **columns)
        rows = (f"{run_id} ship", verdict, seen), (f"{run_id} another-system", "stuck", False)
        db.cursor().executemany("insert into verdicts values (%s, %s, %s, 0, 0, '')", rows)
        expected += [run_id] * listed
    assert ids(db, unresolved=True) == expected[::-1]
    assert {run_id for (run_id,) in db.execute("select run_id from unresolved_runs")} == {*expected}


def test_an_error_is_found_in_either_case_whatever_its_alphabet(db):
    foreign = add(db, 1, error="ÜBERLAST im Gerät")
    assert ids(db, error="überlast") == ids(db, error="GERÄT") == [foreign]


def test_typed_filters_are_trimmed_and_unknown_names_are_refused(db):
    plain = add(db, 1, error="no stock", deployment="0123456789ab")
    spaced = add(db, 2, key=" k", deployment="01ffffffffff")
    assert ids(db, agent=" ship\t", key="k ", error=" STOCK ", deployment=" 0123 ") == [plain]
    assert ids(db, key=" k", error=" ", since=" 2 d") == [spaced]
    for typed, kind, words in [
        ({"agent": "shop"}, NotFound, "No agent is named 'shop'"),
        ({"deployment": "abc"}, NotFound, "No deployment has the id abc"),
        ({"deployment": "01"}, UsageError, "2 deployments"),
        ({"since": "yesterday"}, UsageError, "since yesterday is neither"),
        ({"since": "1h", "until": "2h"}, UsageError, "later than"),
        ({"error": "\0"}, UsageError, "NUL"),
    ]:
        with pytest.raises(kind, match=words):
            ids(db, **typed)
    assert len(ids(db, since="0001-01-01T00:00Z", until="9999-12-31T00:00Z")) == 2
    assert ids(db, since="9999-01-01T00:00Z") == ids(db, until="1900-01-01T00:00Z") == []
    with pytest.raises(UsageError, match="error is blank"):
        typed_filter({"agent": "ship", "error": " "}, to_act=True)
    with pytest.raises(UsageError, match="Give a filter"):
        previews.preview(db, RunFilter(), "cancel")


@pytest.mark.parametrize(
    "text", ["2026-01-15T12:00:00Z", " 2026-01-15 13:00+01:00", "2026-01-15 12:00:00 UTC"]
)
def test_a_time_is_read_as_it_is_typed_or_shown(text):
    assert parse_time(text, "since") == datetime(2026, 1, 15, 12, tzinfo=UTC)


@given(st.text("0123456789.-e hdTZ:+", max_size=24))
def test_any_text_is_a_time_or_is_refused(text):
    try:
        assert parse_time(text, "since").utcoffset() == timedelta(0)
    except UsageError as error:
        assert "neither a time" in str(error)


CAUSES = {
    "the carrier refused *": ["the carrier refused order-17", "the carrier refused A9"],
    "s3.put_v2 failed: no *": ["s3.put_v2 failed: no 1", "s3.put_v2 failed: no 2"],
    "the carrier lost *": ["the carrier lost order-17"],
    "KeyError: *": ["KeyError: 'sku'", 'KeyError: "it\'s"', "KeyError: b'\\''", "KeyError: '\0'"],
    "can't pay * for *": ["can't pay -1,200.50 for cus_NffrFeUf", "can't pay 3 for a.b@c.org"],
    "S3Error: no * at *": [
        "S3Error: no abcdefab-e89b-12d3-a456-abcdefabcdef at 2026-01-15T12:00:00.5+01:00",
        "S3Error: no\n`x`  at 7",
        "S3Error: no 1, 2, 3 at '" + "long " * 1000 + "'",
    ],
    "no error was recorded": [None, " "],
}


def test_errors_that_differ_in_ids_numbers_or_quotes_are_one_cause(db):
    errors = [error for each in CAUSES.values() for error in each]
    runs = {error: add(db, number, error=error) for number, error in enumerate(errors)}
    add(db, 100, agent="bill", error="KeyError: 'a'")
    add(db, 101, error="KeyError: 'b'", resolved_by="r")
    add(db, 102, error="KeyError: 'c'", acknowledged=True)
    found = list_failures(db)
    expected = {("ship", cause): len(each) for cause, each in CAUSES.items()}
    counts = {(group.agent_name, group.cause): group.runs for group in found.groups}
    assert counts == expected | {("bill", "KeyError: *"): 1}
    assert (found.total, found.runs) == (len(CAUSES) + 1, len(errors) + 1)
    assert list_failures(db, offset=1, limit=1) == (found.groups[1:2], found.total, found.runs)
    for cause, each in CAUSES.items():
        listed = ids(db, agent="ship", cause=cause, unresolved=True)
        assert set(listed) == {runs[error] for error in each}

    db.execute("insert into renamed_agents values ('ship', 'ship'), ('bill', 'ship')")
    largest = list_failures(db, agent="ship").groups[0]
    assert (largest.agent_name, largest.runs) == ("bill", 5)
    assert len(ids(db, agent="bill", cause=largest.cause, unresolved=True)) == 5


def test_no_error_keeps_a_run_from_ending(db):
    pick = random.Random(3).choice
    pieces = ["\\", "u0000", "\0", '"', "'", "\n", "é", "😀", "1", " ", "`", "\\" * 3000]
    for number in range(200):
        error = as_text("".join(pick(pieces) for _ in range(6)))
        end = {"run_id": add(db, number, "running"), "status": "failed", "at": 1, "error": error}
        db.execute("select end_runs(%s::json)", [json.dumps([end])])
    assert scalar(db, b"select count(*) from ended where length(cause) between 1 and 300") == 200


def test_a_deployment_is_not_listed_in_part_while_older_runs_are_unread(db, monkeypatch):
    add(db, 1, deployment="d1")
    unreadable = add(db, 2, deployment="?", error="no 7")
    db.execute("insert into journal (run_id, body) values (%s, '{')", [unreadable])
    with monkeypatch.context() as patch:
        patch.setattr(older_runs.complete_older_runs, "__defaults__", (-1,))
        with pytest.raises(Conflict, match="still being read"):
            ids(db, deployment="d1")
    assert len(ids(db, deployment="d1")) == 1
    assert list_runs(db, ids=[unreadable])[0].deployment is None
    assert scalar(db, b"select cause from ended where run_id = %s", [unreadable]) == "no *"


def order_of(db, wanted, action):
    counted = previews.preview(db, wanted, action)
    rows = db.execute("select run_id from bulk_runs where id = %s order by place", [counted.id])
    return [run_id for (run_id,) in rows]


def test_retries_go_in_the_order_in_which_the_events_first_held_their_key(db):
    again = add(db, 5)
    add(db, 1, retried_as=add(db, 4, retried_as=again))
    second, third = add(db, 2), add(db, 3, late=5000)
    assert order_of(db, RunFilter(agent="ship"), "retry") == [again, second, third]


def test_a_cancel_takes_each_lane_from_the_back_and_running_runs_last(db):
    running = [add(db, 1, "running"), add(db, 9, "running", key="other")]
    queued = [add(db, 2, "queued"), add(db, 3, "queued", late=5000), add(db, 4, "queued")]
    order = order_of(db, RunFilter(agent="ship"), "cancel")
    assert (order[:3], set(order[3:])) == (queued[::-1], set(running))


def test_a_preview_says_why_runs_are_left(db):
    add(db, 1)
    add(db, 2, retried_as="r", resolved_by="r")
    add(db, 3, acknowledged=True)
    add(db, 4, "completed")
    add(db, 5, "running", request="cancel")
    add(db, 6, "queued")
    doubts = [(7, {"request": {"remedy": "retry", "a": "\0"}}), (8, {"remedy": "retry"})]
    for number, detail in doubts:
        db.execute(
            "insert into waits values (%(id)s, %(id)s, %(id)s, 'ship', 'effect', '', null, null, "
            "%(detail)s, 0)",
            {"id": add(db, number), "detail": as_text(detail)},
        )
    for action, applies, left in [
        ("retry", 3, {"not_failed": 3, "linked": 1, "in_doubt": 1}),
        ("cancel", 1, {"ended": 6, "cancelling": 1}),
        ("force_cancel", 2, {"ended": 6}),
        ("acknowledge", 3, {"resolved": 1, "acknowledged": 1, "no_alarm": 3}),
        ("recover", 1, {"not_started": 7}),
        ("reopen", 1, {"not_completed": 7}),
    ]:
        found = previews.dry_run(db, RunFilter(agent="ship"), action)
        reasons = Counter({each.reason: each.runs for each in found.left})
        assert (found.matched, found.applies, reasons) == (8, applies, left), action
    assert scalar(db, b"select count(*) from bulk_runs") == 0


def test_a_preview_expires_and_is_then_deleted(db):
    add(db, 1)
    old = previews.preview(db, RunFilter(agent="ship"), "retry")
    db.execute("update bulk_actions set created_at = created_at - %s", [previews.LIFE])
    with pytest.raises(NotFound, match="preview it again"):
        previews.read(db, old.id)
    new = previews.preview(db, RunFilter(agent="ship"), "retry")
    assert db.execute("select id from bulk_runs").fetchall() == [(new.id,)]
