"""Drives the routines that admit, claim and end runs, as intakes and workers do."""

import itertools

from keylane.journal.changes import Change, End, Move, as_text
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.project.spec import AgentSpec
from keylane.store.arguments import admit_arguments, commit_arguments
from keylane.store.database import scalar
from keylane.store.flows import terms_of
from keylane.store.sql import SQL

_numbers = itertools.count(1)


def tenant(**limits):
    return {"tenant": {"key": "tenant", **limits}}


def admit(db, tenants, priority=0, lane=None, agent="a"):
    """One run for each name. Its id starts with that name."""
    decisions = []
    for name in tenants:
        seq = next(_numbers)
        run_id = f"{name}-{seq:09}"
        event = Event(
            run_id=run_id, agent=agent, lane=lane or run_id, at=0, tenant=name, priority=priority
        )
        state = "queued" if lane else "ready"
        decisions.append((Admit(event=event, payload=b"{}", seq=seq, state=state, at=0), b"{}"))
    assert scalar(db, SQL["admit"], ("[]", *admit_arguments(decisions)))
    return [decision.event.run_id for decision, _ in decisions]


def tenants_of(run_ids):
    return [run_id.partition("-")[0] for run_id in run_ids]


class Worker:
    """Of a new deployment with one agent, unless it joins another worker's."""

    def __init__(self, db, slots=1, agent="a", joins=None, **fields):
        self.db = db
        self.deployment = joins.deployment if joins else f"d{next(_numbers)}"
        spec = AgentSpec.model_validate(
            {"name": agent, "description": "A", "type": "tool"} | fields
        )
        agents = [{"agent": agent, "slots": slots, "definition": "{}", "terms": terms_of(spec)}]
        values = {"deployment": self.deployment, "agents": as_text(agents)}
        db.execute(SQL["introduce_deployment"], values)
        self.id = scalar(db, SQL["register_worker"], values | {"name": "test", "lease": 10**12})
        db.execute(SQL["open_flows"])
        self.next_due = self.left_over = None

    def arguments(self, end=(), sleep=(), wake=(), room=250):
        changes = [Change(run, move=End(run, "completed", 1)) for run in end]
        for runs, due in (sleep, 2**62), (wake, 1):
            changes += [Change(run, move=Move(run, "waiting", due)) for run in runs]
        return self.id, next(_numbers), room, True, *commit_arguments(changes)

    def claim(self, **moves):
        """Store the ends and waits, and return the runs that it gets in the same commit."""
        head, *runs = self.db.execute(SQL["commit_batch"], self.arguments(**moves))
        self.next_due, self.left_over = head[3:5]
        return [run[0] for run in runs]

    def work(self, count, running=()):
        """End each run as soon as it has it, until it has had `count`, or gets none."""
        started = []
        while len(started) < count and (running := self.claim(end=running)):
            started += running
        self.claim(end=running, room=0)
        return started

    def leave(self):
        self.db.execute(SQL["release_worker"], {"worker": self.id})


def pass_time(db, seconds):
    """Moves all that the claim remembers into the past."""
    db.execute(
        f"""
        update live set due = due - {seconds}e6 where state = 'ready';
        update turns set since = since - {seconds}e6, free_at = free_at - {seconds}e6;
        update rate_spends set at = at - {seconds}e6, expires_at = expires_at - {seconds}e6;
        """
    )
