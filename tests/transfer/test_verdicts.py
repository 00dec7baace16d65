"""The copy of the verdicts topic in PostgreSQL."""

import threading
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from support.waiting import wait_until

from keylane import clock
from keylane.ids import first_id_at, new_run_id
from keylane.messages.receipts import receipt_key
from keylane.messages.verdicts import Summary, Verdict
from keylane.operations import verdicts
from keylane.store.database import connect
from keylane.store.migrate import migrate
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.topics import ensure_topics
from keylane.transfer.verdicts import Projector


@pytest.fixture
def db(settings):
    ensure_topics(settings)
    migrate(settings)
    with connect(settings) as db:
        yield db


@contextmanager
def projecting(settings, copies=1):
    stop = threading.Event()
    threads = [threading.Thread(target=Projector(settings).run, args=[stop]) for _ in range(copies)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def verdict(run_id, name, status="running", at=None, **more):
    fields = {"reason": "why", "action": "what", "evidence": Summary(status), **more}
    at = at or datetime.now(UTC)
    return Verdict(v=1, workflow_id="w", run_id=run_id, verdict=name, at=at, **fields)


def publish(settings, *records):
    """Each is a verdict, or a run id with the bytes to write for it."""
    producer = clients.producer(settings)
    for each in records:
        run_id, body = each if isinstance(each, tuple) else (each.run_id, msgspec.json.encode(each))
        producer.produce(settings.topic("verdicts"), body, receipt_key("w", run_id))
    assert producer.flush(30) == 0


def add_ended(db, run_id):
    db.execute("insert into ended values (%s, 'w', '', null, 'completed', 0, 0, 0)", [run_id])


def await_counts(db, **counts):
    wait_until(lambda: verdicts.count_verdicts(db) == Counter(counts), what=f"the counts {counts}")
    assert len(verdicts.list_verdicts(db, limit=1000)) == sum(counts.values())


def test_two_projectors_keep_each_runs_last_verdict_and_true_counts(settings, db):
    ids = ["plain", "a b/c", "\0\x1e", "€" * 1000, *map(str, range(46))]
    at = datetime.now(UTC) - timedelta(minutes=5)
    with projecting(settings, copies=2):
        publish(settings, *(verdict(id, "queued", "queued") for id in ids), ("bad", b"\xff"))
        await_counts(db, queued=50)
        done = [verdict(id, "unverified", "completed", at) for id in ids[:30]]
        publish(settings, *(verdict(id, "working") for id in ids[:40]), *done)
        await_counts(db, queued=10, working=10, unverified=30)

    activity = verdicts.recent_activity(db)
    assert {minute.start: minute.ended for minute in activity if minute.ended} == {
        at.replace(second=0, microsecond=0): 30
    }
    assert (activity[0].backlog, max(minute.backlog for minute in activity)) == (0, 50)
    assert [verdicts.list_verdicts(db, run_id=id) for id in ids[:4]] == [[v] for v in done[:4]]
    # All thirty have one time, which paging must not trip over.
    first = verdicts.list_verdicts(db, verdicts=["unverified"], limit=12)
    rest = verdicts.list_verdicts(db, verdicts=["unverified"], before=verdicts.cursor_of(first[-1]))
    assert sorted(each.run_id for each in first + rest) == sorted(ids[:30])

    publish(settings, *((id, None) for id in ids[:4]))
    with projecting(settings):
        await_counts(db, queued=10, working=10, unverified=26)


def test_a_copy_that_may_have_missed_tombstones_starts_over(settings, db):
    with projecting(settings):
        publish(settings, verdict("kept", "failed", "failed"), verdict("alarm", "stuck"))
        await_counts(db, failed=1, stuck=1)
    db.execute("insert into verdicts values ('evicted w', 'failed', false, 0, 0, '')")
    db.execute("update verdict_counts set runs = 2 where verdict = 'failed'")
    db.execute("update verdict_position set copied_at = copied_at - 90000e6")

    with projecting(settings):
        await_counts(db, failed=1, stuck=1)


def test_a_run_without_a_verdict_after_a_minute_is_noticed(settings, db):
    older = first_id_at(clock.now() - 2 * verdicts.MINUTE) + "0" * 18
    add_ended(db, new_run_id())
    assert not verdicts.verdicts_lag(db)
    add_ended(db, older)
    assert verdicts.verdicts_lag(db)

    with projecting(settings):
        publish(settings, verdict(older, "unverified", "completed"))
        wait_until(lambda: not verdicts.verdicts_lag(db))


def test_retention_spares_a_run_until_its_alarm_is_acknowledged(settings, db):
    alarm, seen, fine, unjudged = ids = [new_run_id() for _ in range(4)]
    for run_id in ids:
        add_ended(db, run_id)
    with projecting(settings):
        publish(
            settings,
            verdict(alarm, "false_success", "completed"),
            verdict(seen, "false_success", "completed", acknowledged_by="ana"),
            verdict(fine, "healthy_complete", "completed"),
        )
        await_counts(db, false_success=1, acknowledged=1, healthy_complete=1)

    bounds = {"after": "", "created_before": "g", "before": clock.now(), "limit": 10}
    assert {row[0] for row in db.execute(SQL["expired_runs"], bounds)} == {seen, fine, unjudged}
