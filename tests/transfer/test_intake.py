"""The copy of the scheduler's decisions in PostgreSQL."""

import msgspec
from streams.counting import running
from support.waiting import wait_until

from keylane import clock
from keylane.ids import new_run_id
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.streams.topics import ensure_topics
from keylane.transfer.intake import Intake


def test_a_decision_that_the_client_delivers_twice_in_a_batch_is_stored_once(system, monkeypatch):
    copy = Intake._copy
    monkeypatch.setattr(Intake, "_copy", lambda self, db, r, batch: copy(self, db, r, batch * 2))
    ensure_topics(system.settings)
    migrate(system.settings)
    now = clock.now()
    events = [Event(run_id=new_run_id(), agent="a", lane=str(n), at=now) for n in range(50)]
    admissions = [
        Admit(event=event, payload=msgspec.Raw(b"{}"), seq=0, state="ready", at=now)
        for event in events
    ]
    system.produce("dispatch", map(msgspec.json.encode, admissions))

    with running(Intake(system.settings)), connect(system.settings) as db:
        wait_until(lambda: scalar(db, "select count(*) from live") == 50)
        assert scalar(db, "select count(*) from journal") == 50
