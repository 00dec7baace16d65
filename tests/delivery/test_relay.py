"""The relay's pace."""

import threading
from contextlib import contextmanager

from support.waiting import wait_until

from keylane.operations.common import apply
from keylane.runs import outbox
from keylane.store.changes import Change
from keylane.store.database import connect, scalar


@contextmanager
def relaying(settings):
    stop = threading.Event()
    thread = threading.Thread(target=outbox.Relay(settings).run, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        outbox.hurry()
        thread.join()


def test_someone_who_waits_for_an_end_does_not_wait_for_the_pace(system, monkeypatch):
    monkeypatch.setattr(outbox, "PACE_SECONDS", 3600)
    monkeypatch.setattr(outbox, "POLL_SECONDS", 3600)
    system.start("api").stop()  # for its topics and tables
    with connect(system.settings) as db:
        db.execute("select setval('outbox_clock', now_us())")
        with relaying(system.settings):
            for n in range(3):
                apply(db, Change("", outgoing=[("commands", b"lane", b"%d" % n)]))
                outbox.hurry()
                wait_until(lambda: scalar(db, "select count(*) from outbox") == 0)
    assert system.read("commands", 3) == [0, 1, 2]
