"""Lets parents and children take turns, as the scheduler and the workers would."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Protocol, Self

from msgspec import structs

from keylane.engine.child_rows import BY_PARENT
from keylane.engine.restarts.carrying import rows_for
from keylane.journal.changes import WaitRow, as_text
from keylane.journal.record import Record
from keylane.journal.values import decode
from keylane.messages.commands import Submit
from keylane.messages.dispatch import Admit, Append, Dismiss, Dispatch, Interrupt, Release
from keylane.project.model import Agent
from keylane.testing.children.cycles import Cycles, Seat, Terms
from keylane.testing.children.lanes import Lanes
from keylane.testing.children.table import ChildRow, MemoryChildren

MAX_TURNS = 1_000_000


class Member(Protocol):
    """What is needed of a `SandboxRun`."""

    id: str
    due: int | None
    lane: str | None  # if it has a key

    @property
    def record(self) -> Record: ...

    @property
    def status(self) -> str: ...

    def related(self, submit: Submit) -> Self: ...

    def take_turn(self) -> None: ...

    def skips_to_due(self) -> bool: ...

    def ask_to_cancel(self, detail: dict[str, Any]) -> bool: ...


class Store(Protocol):
    """And of a `Memory`."""

    children: MemoryChildren
    journals: dict[str, list[str]]

    def now(self) -> int: ...

    def skip_to(self, moment: int) -> None: ...

    def add(self, row: Append | Dismiss) -> None: ...

    def note(self, run_id: str, action: str, /, **detail: Any) -> None: ...

    def undecided(self, run_id: str) -> list[WaitRow]: ...


class Family:
    """All the runs of one store that have a parent or a child."""

    # A crash test must end, so it sends no delayed child that comes from another.
    most_delays: int | None = None

    def __init__(self, store: Store) -> None:
        self._store, self._table = store, store.children
        self.runs: dict[str, Any] = {}  # every run, related or not
        self.agents: Mapping[str, Agent] = {}  # by each of their names
        self._asked_by: dict[str, list[str]] = {}
        self._delays: dict[str, int] = {}  # of each child: how many lie between it and its root
        self._open: dict[str, Member] = {}
        self._unstarted: set[str] = set()
        self._delayed: dict[str, tuple[int, Submit]] = {}
        self._lanes = Lanes()
        self._strangers: dict[str, list[Member]] = {}  # by lane: runs that no child has met
        self._table.refusal = Cycles(self._table, self).refusal

    def in_lane(self, lane: str) -> Iterator[str]:
        runs = chain(
            self._lanes.runs_in(lane),
            (it.id for it in self._strangers.get(lane, ()) if it.id not in self._delays),
        )
        return (run for run in runs if not self._table.has_ended(run))

    def seat_of(self, run_id: str) -> Seat:
        event = self.runs[run_id].record.event
        return Seat(event.agent, None if event.tenant is None else as_text(event.tenant))

    def terms_of(self, agent: str) -> Terms:
        if not (found := self.agents.get(agent)):
            return Terms(agent, 1, None, False)
        rule, tenant, slots = (
            found.spec.concurrency,
            found.spec.tenant,
            found.spec.max_concurrent_runs,
        )
        drops = bool(rule and rule.on_conflict == "drop")
        return Terms(found.name, slots, tenant.max_concurrent_runs if tenant else None, drops)

    def enrol(self, run: Member) -> None:
        self.runs[run.id] = run
        if run.lane:
            self._strangers.setdefault(run.lane, []).append(run)

    def includes(self, run_id: str) -> bool:
        self._take_news()
        table = self._table
        related = run_id in self._delays or run_id in self._asked_by or run_id in self._lanes
        return related or run_id in table.awaited_by

    def is_queued(self, run_id: str) -> bool:
        return run_id in self._unstarted

    def children_of(self, run_id: str) -> list[Any]:
        return [self.runs[each] for each in self._asked_by.get(run_id, ())]

    def descendants_of(self, run_id: str) -> Iterator[Any]:
        ahead = self.children_of(run_id)[::-1]
        while ahead:
            yield (run := ahead.pop())
            ahead += self.children_of(run.id)[::-1]

    def go_on(self, run: Member, until: int | None = None) -> None:
        """Until nothing is left but what a test must decide, and the children that are delayed."""
        if run.status in ("waiting", "quarantined"):
            self._open[run.id] = run
        for _ in range(MAX_TURNS):
            self._take_news()
            if ready := self._ready():
                self._give_turns(ready)
            elif (due := self._next_skip()) and not (until and due > until):
                self._store.skip_to(due)
            else:
                return
        raise AssertionError(f"The runs took {MAX_TURNS:,} turns, and have not ended.")

    def next_due(self, run: Member) -> int | None:
        """Of its own timers and deadlines, and its descendants'."""
        runs = [it.id for it in (run, *self.descendants_of(run.id))]
        runs += self._awaited_by(run.id)
        timers = [self._open[id].due for id in runs if id in self._open]
        timers += [self._delayed[id][0] for id in runs if id in self._delayed]
        return min(filter(None, timers), default=None)

    def _ready(self) -> list[Member]:
        """Parents go last, so that one is woken once for many children."""
        now, woken = self._store.now(), self._table.woken
        started = [run for id, run in self._open.items() if id not in self._unstarted]
        fresh = (id for id in self._open if id in self._unstarted and id in self._lanes)
        ready = [self._open[id] for id in fresh if self._lanes.has_key(id)]
        ready = ready or [run for run in started if run.due and run.due <= now]
        return ready or [run for run in started if run.id in woken]

    def _give_turns(self, runs: list[Member]) -> None:
        for run in runs:
            self._unstarted.discard(run.id)
            self._table.woken.discard(run.id)
            if run.id in self._open and run.status == "waiting":
                run.take_turn()
                self._take_news()
            else:
                run.due = None

    def _next_skip(self) -> int | None:
        """No timer of a run is skipped to while a child that it awaits is held up."""
        timers = self._lanes.timers
        for run in sorted((it for it in self._open.values() if it.due), key=lambda it: it.due or 0):
            if run.skips_to_due() and not any(map(self._is_held_up, self._awaited_by(run.id))):
                timers.append(run.due or 0)
                break
        return min(timers, default=None)

    def _is_held_up(self, run_id: str) -> bool:
        """By a decision, or by a sleep that is not to be skipped."""
        run = self._open.get(run_id)
        return bool(self._store.undecided(run_id) or (run and run.due and not run.skips_to_due()))

    def _awaited_by(self, run_id: str) -> list[str]:
        """At any depth, with the runs behind which they queue."""
        found, ahead = dict[str, None](), [run_id]
        while ahead:
            rows = self._table.awaited_by.get(ahead.pop(), {}).values()
            holders = {it for row in rows for it in (row.holder, self._lanes.holder(row.lane))}
            ahead += (new := [each for each in holders if each and each not in found])
            found |= dict.fromkeys(new)
        return [*found]

    def _take_news(self) -> None:
        table = self._table
        while True:
            now = self._store.now()
            unsent, table.unsent = table.unsent, []
            for submit, due, retries in unsent:
                self._ask(submit, due, retries)
            while table.just_ended:
                self._finish(table.just_ended.pop(0))
            for release in self._lanes.tick(now):
                self._carry_out(release)
            for due, submit in sorted(self._delayed.values(), key=lambda each: each[0]):
                if due <= now:
                    del self._delayed[submit.event.run_id]
                    self._send(submit)
            cancels, table.to_cancel = table.to_cancel, []
            for row in cancels:
                self._cancel(row)
            if not table.just_ended:
                return

    def retry(self, submit: Submit, retries: str) -> Any:
        """An operator's retry of a child, which queues in its lane."""
        self._ask(submit, 0, None, self.runs[retries])
        self.go_on(run := self.runs[submit.event.run_id])
        return run

    def _ask(self, submit: Submit, due: int, retries: str | None, like: Any = None) -> None:
        run_id, parent = submit.event.run_id, submit.event.parent
        assert parent
        run = self._open[run_id] = (like or self.runs[parent.run_id]).related(submit)
        self._unstarted.add(run.id)
        self._asked_by.setdefault(parent.run_id, []).append(run_id)
        self._delays[run_id] = self._delays.get(parent.run_id, 0) + bool(due)
        if retries:
            self._store.note(retries, "retry", by=BY_PARENT, retried_as=run_id)
        if not due:
            self._send(submit)
        elif self.most_delays is None or self._delays[run_id] <= self.most_delays:
            self._delayed[run_id] = due, submit

    def _send(self, submit: Submit) -> None:
        now, lane = self._store.now(), submit.event.lane
        for run in self._strangers.pop(lane, ()):
            if run.id not in self._delays and run.status in ("waiting", "quarantined", "queued"):
                event = structs.replace(run.record.event, lane=lane)
                self._lanes.submit(Submit(event=event, payload=submit.payload), now)
        for decision in self._lanes.submit(submit, now):
            self._carry_out(decision)

    def _carry_out(self, decision: Dispatch) -> None:
        store = self._store
        if isinstance(decision, Admit):
            store.journals[decision.event.run_id][0] = as_text(decision)
        elif isinstance(decision, Append | Dismiss):
            store.add(decision)
        elif isinstance(decision, Interrupt):
            store.note(decision.run_id, "interrupted", run_id=decision.by)
            self._table.woken.add(decision.run_id)
        elif isinstance(decision, Release) and (old := decision.restarts):
            new = self.runs[decision.run_id].record.admission
            rows = rows_for(self.runs[old].record, old, new, store.now())
            store.journals[decision.run_id] += map(as_text, rows)

    def _finish(self, run_id: str) -> None:
        self._open.pop(run_id, None)
        self._delayed.pop(run_id, None)
        self._unstarted.discard(run_id)
        if run_id in self._lanes:
            restarted = "restarted_by" in self.runs[run_id].record.restart_links
            if release := self._lanes.finish(run_id, restarted, self._store.now()):
                self._carry_out(release)

    def _cancel(self, row: ChildRow) -> None:
        run = self._open.get(row.holder or "")
        if not (run and row.cancel) or row.shared or len(run.record.events) > 1:
            return
        if not run.record.cancel and run.ask_to_cancel(decode(row.cancel)):
            self._table.woken.add(run.id)
