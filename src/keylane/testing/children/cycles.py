"""Which awaited children could never end. `cycles.sql` has the same rules."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Protocol

from keylane.engine.child_rows import BY_CODE
from keylane.testing.children.table import ChildRow, MemoryChildren


class Terms(NamedTuple):
    """Of an agent, under whichever name."""

    name: str
    slots: int
    tenant_slots: int | None
    drops: bool


class Seat(NamedTuple):
    agent: str
    tenant: str | None  # as JSON


class Pool(NamedTuple):
    """The slots of an agent, or those of one of its tenants."""

    agent: str
    tenant: str | None
    cap: int


class Runs(Protocol):
    def in_lane(self, lane: str) -> Iterable[str]:
        """The open runs, in their order."""

    def seat_of(self, run_id: str) -> Seat: ...

    def terms_of(self, agent: str) -> Terms: ...


class Cycles:
    def __init__(self, table: MemoryChildren, runs: Runs) -> None:
        self._table, self._runs = table, runs
        self._in_calls: dict[str, ChildRow] = {}
        self._executing: set[str] = set()

    def refusal(self, asked: ChildRow) -> str | None:
        """Why its parent may not await it."""
        if asked.id.startswith(BY_CODE):
            self._in_calls[asked.id] = asked
        self._in_calls = {id: it for id, it in self._in_calls.items() if _is_open(it)}
        if not self._counts(asked):
            return None
        if chain := self._chain(asked, lambda run: run == asked.parent):
            return (
                f"awaiting {asked.agent} would close a cycle of lanes: "
                f"{self._in_words(asked.parent, *chain)}. Each awaits a child that cannot end "
                "before the next does. Give the child another key, or do not wait for it"
            )
        return self._of_slots(asked)

    def _of_slots(self, asked: ChildRow) -> str | None:
        calls = [row for row in self._in_calls.values() if self._counts(row)]
        held = {row.parent for row in calls}
        self._executing = {asked.parent, *(row.parent for row in self._in_calls.values())}
        while wanted := self._wanted(asked, pools := self._used_up_by(held)):
            keepers = {run for runs in pools.values() for run in runs}
            still = {it.parent for it in calls if it.parent in keepers and self._wanted(it, pools)}
            if still == held:
                pool, chain = wanted
                limit = f"{'' if pool.tenant is None else 'tenant.'}max_concurrent_runs: {pool.cap}"
                return (
                    f"awaiting {asked.agent} would close a cycle of slots: "
                    f"{self._in_words(asked.parent, *chain)} -> {pool.agent}. Every slot of "
                    f"{pool.agent} ({limit}) is kept by a tool that waits in such a cycle. Raise "
                    "that limit, or do not wait for the child"
                )
            held = still
        return None

    def _used_up_by(self, keepers: set[str]) -> dict[Pool, list[str]]:
        pools = defaultdict[Pool, list[str]](list)
        for run in keepers:
            terms = self._runs.terms_of((seat := self._runs.seat_of(run)).agent)
            pools[Pool(terms.name, None, terms.slots)].append(run)
            if terms.tenant_slots:
                pools[Pool(terms.name, seat.tenant or "", terms.tenant_slots)].append(run)
        ordered = sorted(pools, key=lambda it: (it.agent, it.tenant is not None, it.tenant))
        return {pool: pools[pool] for pool in ordered if len(pools[pool]) >= pool.cap}

    def _wanted(self, row: ChildRow, pools: Iterable[Pool]) -> tuple[Pool, list[str]] | None:
        """The first of these that the child waits for, and the runs through which it does."""
        for pool in pools:
            if self._needs(row, pool):
                return pool, []
            if chain := self._chain(row, partial(self._awaits_one_of, pool)):
                return pool, chain
        return None

    def _awaits_one_of(self, pool: Pool, run: str) -> bool:
        return any(self._needs(row, pool) for row in self._awaited_by(run))

    def _needs(self, row: ChildRow, pool: Pool) -> bool:
        if self._runs.terms_of(row.agent).name != pool.agent or row.holder in self._executing:
            return False
        ahead = takewhile(lambda run: run != row.holder, self._runs.in_lane(row.lane))
        tenants = (self._runs.seat_of(run).tenant for run in ahead if run not in self._executing)
        return pool.tenant in (None, row.tenant or "") or pool.tenant in (
            it or "" for it in tenants
        )

    def _chain(self, row: ChildRow, is_goal: Callable[[str], bool]) -> list[str]:
        """The runs through which the child waits for such a one, and that one."""
        first = self._first_of(row.lane)
        ahead, seen = deque([[first]] if first else []), {first, None}
        while ahead:
            if is_goal((chain := ahead.popleft())[-1]):
                return chain
            for child in self._awaited_by(chain[-1]):
                if (following := self._first_of(child.lane)) and following not in seen:
                    seen.add(following)
                    ahead.append([*chain, following])
        return []

    def _awaited_by(self, run: str) -> Iterator[ChildRow]:
        return filter(self._counts, self._table.awaited_by.get(run, {}).values())

    def _counts(self, row: ChildRow) -> bool:
        """A child that its busy lane will drop waits for nobody."""
        if not _is_open(row) or self._table.has_ended(row.holder):
            return False
        drops = self._runs.terms_of(row.agent).drops
        return not drops or self._first_of(row.lane) in (None, row.holder)

    def _first_of(self, lane: str) -> str | None:
        return next(iter(self._runs.in_lane(lane)), None)

    def _in_words(self, *runs: str) -> str:
        return " -> ".join(f"{self._runs.seat_of(run).agent} (run {run})" for run in runs)


def _is_open(row: ChildRow) -> bool:
    return row.awaited and not row.answer
