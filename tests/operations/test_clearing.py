"""Which runs are not yet resolved, and acknowledging them, straight on the tables."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from keylane.errors import Conflict
from keylane.messages.receipts import receipt_key
from keylane.messages.verdicts import DeliverableSeen, Summary, Verdict
from keylane.operations import verdicts
from keylane.operations.clearing import acknowledging, corrections
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.outbox import outgoing_in
from keylane.store.sql import SQL
from keylane.transfer.verdicts import _columns

NOON = datetime(2026, 1, 15, 12, tzinfo=UTC)


@pytest.fixture
def db(settings):
    migrate(settings)
    with connect(settings) as db:
        yield db


def end(db, run_id, status="failed"):
    db.execute("insert into ended values (%s, 'w', '', null, %s, 0, 0, 0)", [run_id, status])


def judge(db, run_id, name, status="failed", **more):
    fields = {"reason": "why", "action": "what", "evidence": Summary(status), "at": NOON} | more
    verdict = Verdict(v=1, workflow_id="w", run_id=run_id, verdict=name, **fields)
    columns = _columns({receipt_key("w", run_id): msgspec.json.encode(verdict)})
    assert scalar(db, SQL["copy_verdicts"], ("{}", "{}", *columns))


def unresolved(db):
    return sorted(run_id for (run_id,) in db.execute("select run_id from unresolved_runs"))


def sent(db):
    rows = db.execute("delete from outbox returning parcel").fetchall()
    return [msgspec.json.decode(body) for (row,) in rows for *_, body in outgoing_in(row)]


def test_failed_runs_and_alarms_are_unresolved_once_each_until_they_are_acknowledged(db):
    for run_id in ("unjudged", "judged", "lagging", "doubtful"):
        end(db, run_id)
    for run_id in ("false", "fine"):
        end(db, run_id, "completed")
    judge(db, "judged", "failed")
    judge(db, "lagging", "working", "running")
    judge(db, "doubtful", "uncertain_effect")
    judge(db, "false", "false_success", "completed")
    judge(db, "fine", "unverified", "completed")
    judge(db, "another-system", "stuck", "running")
    expected = ["doubtful", "false", "judged", "lagging", "unjudged"]
    assert unresolved(db) == expected

    change = acknowledging.acknowledge_runs(db, [*expected, "fine", "nobody", "\0"], "ana")
    assert [each.run_id for each in change.items] == expected
    assert [each.run_id for each in change.refused] == ["fine", "nobody", "\0"]
    assert unresolved(db) == []
    assert {each["run_id"]: each["verdict"] for each in sent(db)} == {
        "doubtful": "uncertain_effect",
        "false": "false_success",
        "judged": "failed",
        "lagging": "failed",
        "unjudged": "failed",
    }
    assert not acknowledging.acknowledge_runs(db, expected, "bo").items

    judge(db, "unjudged", "failed")  # before its acknowledgement has been folded
    judge(db, "lagging", "uncertain_effect")  # which nobody has seen
    assert unresolved(db) == ["lagging"]


def test_an_acknowledgement_by_receipt_holds_until_the_verdict_changes(db):
    end(db, "a")
    judge(db, "a", "uncertain_effect", acknowledged_by="ana")
    assert unresolved(db) == []
    judge(db, "a", "failed")
    assert unresolved(db) == ["a"]


def test_a_resolved_verdict_is_counted_and_listed_apart(db):
    judge(db, "a", "failed")
    judge(db, "b", "failed", reason='it says ,"resolved_by":"x"')
    judge(db, "a", "failed", resolved_by="c", acknowledged_by="ana")
    assert +verdicts.count_verdicts(db) == {"failed": 1, "resolved": 1}
    assert [each.run_id for each in verdicts.list_verdicts(db, verdicts=["resolved"])] == ["a"]
    with pytest.raises(Conflict, match="already resolved, by c"):
        acknowledging.acknowledge(db, "w", "a", "failed", "bo")
    judge(db, "a", "failed")
    assert +verdicts.count_verdicts(db) == {"failed": 2}


def test_a_list_is_acknowledged_as_it_was_previewed(db, monkeypatch):
    monkeypatch.setattr(acknowledging, "BATCH", 2)
    for number in range(5):
        judge(db, f"old {number}", "stuck", "running")
    judge(db, "other", "failed")
    preview = acknowledging.acknowledge_listed(db, "stuck", "ana", dry_run=True)
    assert (preview.count, sent(db)) == (5, [])

    judge(db, "new", "stuck", "running", at=preview.until + timedelta(microseconds=1))
    assert acknowledging.acknowledge_listed(db, "stuck", "ana", until=preview.until).count == 5
    assert sorted(each["run_id"] for each in sent(db)) == [f"old {n}" for n in range(5)]
    assert acknowledging.acknowledge_listed(db, "stuck", "ana", dry_run=True).count == 1


def test_a_judgement_that_was_taken_for_a_missing_check_is_judged_anew(db):
    judgement = DeliverableSeen(NOON, "style", True, "judged", 0.95)
    for run_id, expects in (("wrong", ("style",)), ("right", ("report", "style"))):
        seen = Summary("completed", NOON, expects=expects, deliverable=judgement)
        judge(db, run_id, "false_success", evidence=seen)
    corrections.correct_verdicts(db)
    assert [(each["run_id"], each["at"]) for each in sent(db)] == [
        ("wrong", "2026-01-15T12:00:00Z")
    ]
