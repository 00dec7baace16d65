"""What health is told of a parent whose child has no verdict that could speak for it."""

import json
from dataclasses import replace

from engine.children.test_cycles import admit, ask, deploy, run_of, write_of

from keylane.clock import SECOND
from keylane.ids import first_id_at
from keylane.operations.queries import now
from keylane.operations.standing.parents import ARRIVAL_TIME, report_held_parents
from keylane.store.database import open_connection
from keylane.store.migrate import migrate
from keylane.store.outbox import outgoing_in


def told(db):
    report_held_parents(db, SECOND)
    rows = db.execute("delete from outbox returning parcel").fetchall()
    sent = [json.loads(it) for (row,) in rows for to, _, it in outgoing_in(row) if to == "health"]
    return [(each["run_id"], each["state"], each["trouble"]) for each in sent]


def test_a_child_that_has_not_arrived_or_has_no_worker_is_reported_once_and_taken_back(settings):
    migrate(settings)
    with open_connection(settings) as db:
        deploy(db)
        parent, sent_at = run_of("wide", running=True), now(db)
        prompt, late = (
            replace(run_of("two"), id=first_id_at(at)) for at in (sent_at, sent_at - ARRIVAL_TIME)
        )
        admit(db, parent)
        ask(db, (parent, write_of(prompt)))
        assert told(db) == []
        ask(db, (parent, write_of(late)))
        assert told(db) == [(parent.id, "open", f"run {late.id} cannot start: it has not arrived")]
        assert told(db) == []
        admit(db, prompt, late)
        assert told(db) == [(parent.id, "closed", "")]
        db.execute("update workers set expires_at = 1")
        assert told(db) == [(parent.id, "open", f"run {late.id} cannot start: no worker is alive")]
        db.execute("delete from live where run_id = %s", [parent.id])
        db.execute("update children set awaited = false")
        assert told(db) == db.execute("select from held_parents").fetchall() == []
