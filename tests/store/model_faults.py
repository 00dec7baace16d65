"""The model fails without any one of the SQL's protections. `make test-claims` runs this."""

import pytest
from store.model import Model, WideModel
from store.model_rules import Broken

from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate

STRANDED, DEADLOCK = "no run is stranded", "nothing deadlocks"
TOO_MANY, TWO_OWNERS = "no more runs than slots", "no run has two owners"

# A routine, a piece of it, what takes its place, and the rules of which one must break.
FAULTS = {
    "an admit locks no lane": ("admit", "for key share", "", STRANDED),
    "an admit locks lanes in any order": ("admit", "order by 1 ", "order by 1 desc ", DEADLOCK),
    "an admit locks no position": (
        "admit",
        "do update set next_offset = 0 where false",
        "do nothing",
        "stored once",
    ),
    "a commit locks lanes in any order": ("lock_own_lanes", "by lane", "by random()", DEADLOCK),
    "a commit locks no lane": ("lock_own_lanes", "for update", "", f"{DEADLOCK}|no signal"),
    "a cancel locks only its own run": ("lock_lane_of", "1 for update", "1", STRANDED),
    "a cancel locks nothing": (
        "end_idle_run",
        "perform lock_lane_of(run);",
        "",
        f"{STRANDED}|{TWO_OWNERS}|an idle one",
    ),
    "a signal does not lock its run": ("keep_signal", "for no key update", "", "no signal is kept"),
    "a claim locks no run": (
        "claim",
        "for no key update skip locked",
        "",
        f"{TWO_OWNERS}|{DEADLOCK}",
    ),
    "a claim waits for runs": ("claim", " skip locked", "", DEADLOCK),
    "a claim does not lock its share": (
        "reserve_slots",
        "for no key update skip locked",
        "",
        TOO_MANY,
    ),
    "shares grow at the same time": ("reserve_slots", "xact_lock(", "xact_lock_shared(", TOO_MANY),
    "a share is taken while in use": ("make_room", "continue when not found;", "", TOO_MANY),
    "no share is taken": ("make_room", "exit when room >= needed", "exit", "no slot is unused"),
    "a commit does not wait for a pause or a takeover": (
        "commit_batch",
        "perform share_scheduling();",
        "",
        f"during a pause|{TOO_MANY}|{DEADLOCK}",
    ),
    "a takeover frees no run": ("lose_workers", "owner = lost.id r", "false r", "has an owner"),
    "a move overlooks a notification": ("apply_changes", "l.mail", "0", "sleeps"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_finds(url, at, fault):
    routine, piece, instead, rules = FAULTS[fault]
    migrate(at(url))
    with connect(at(url)) as db:
        definition = scalar(db, "select pg_get_functiondef(%s::regproc)", [routine])
        assert piece in definition
        db.execute(definition.replace(piece, instead))
    with pytest.raises(Broken, match=rules):
        (WideModel if rules == DEADLOCK else Model)(at(url), fault).run(rounds=300)
