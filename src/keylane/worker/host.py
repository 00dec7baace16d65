"""The engine's `Host` on a worker: PostgreSQL, under one lease."""

import asyncio
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from keylane.artifacts.store import Artifacts
from keylane.calls.call import Processes
from keylane.calls.executor import CallExecutor
from keylane.calls.limits import Limits
from keylane.clock import SECOND
from keylane.engine.child_rows import ANSWERS_AT_ONCE, Answer
from keylane.engine.execution import Bookmark
from keylane.errors import Conflict
from keylane.journal import emits
from keylane.journal import entries as e
from keylane.journal.changes import Change, Emit, Outgoing, as_text
from keylane.journal.conversation.deferrals import Known
from keylane.journal.sessions import SessionStore
from keylane.journal.state.rows import StateRow
from keylane.messages.conversations import Models
from keylane.project.model import Agent, Project
from keylane.project.plan import Definition, stored_definition
from keylane.project.renames import Names
from keylane.settings import Settings
from keylane.store.limits import PostgresLimits, WatchedLimits
from keylane.store.pool import Queries
from keylane.store.sessions import PostgresSessions
from keylane.worker.lease import Lease
from keylane.worker.writer import Writer


@dataclass
class DatabaseHost(ABC):
    """What is the same in the worker's process and in those of runs that go on apart."""

    settings: Settings
    project: Project
    names: Names
    artifacts: Artifacts
    models: Models
    executor: CallExecutor
    processes: Processes
    pool: Queries
    worker: int

    def __post_init__(self) -> None:
        self.lease_seconds = self.settings.lease_seconds
        self.max_journal_bytes = self.settings.max_journal_mb * 2**20
        self.sessions: SessionStore = PostgresSessions(self.pool)
        self.limits: Limits = PostgresLimits(self.pool)
        self.agents = self.names.agents(self.project)  # by each of their names

    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    def commit(self, change: Change) -> asyncio.Future[None]: ...

    @abstractmethod
    async def confirm_lease(self) -> None: ...

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def decision(self, token: str) -> e.Decision | None:
        rows = await self.pool.query("read_decision", token=token, expired=as_text(e.EXPIRED))
        return msgspec.json.decode(rows[0][0], type=e.Decision) if rows and rows[0][0] else None

    async def decisions(self, run_id: str, tokens: list[str]) -> dict[str, e.Decision]:
        rows = await self.pool.query("decided_waits", run_id=run_id, tokens=tokens)
        return {token: msgspec.json.decode(text, type=e.Decision) for token, text in rows}

    async def read_on(self, run_id: str, mark: Bookmark) -> list[tuple[int, str | None]]:
        return await self.pool.query("read_on", run_id=run_id, number=mark.number, rows=mark.rows)

    async def approvals_of(self, call: str) -> list[Known]:
        return [Known(*row) for row in await self.pool.query("read_approvals_of_call", call=call)]

    async def tools_put_off(self, prefix: str) -> list[str]:
        return [name for (name,) in await self.pool.query("read_tools_put_off", prefix=prefix)]

    async def journal(self, run_id: str) -> list[e.Row]:
        return e.decode_journal(
            row[0] for row in await self.pool.query("read_journal", run_id=run_id)
        )

    async def child_id(self, id: str) -> str | None:
        rows = await self.pool.query("read_child_id", id=id)
        return rows[0][0] if rows else None

    async def child_links(self, prefix: str) -> list[str]:
        return [id for (id,) in await self.pool.query("read_child_links", prefix=prefix)]

    async def children_with_approvals(self, parent: str) -> list[str]:
        return [id for (id,) in await self.pool.query("children_with_approvals", parent=parent)]

    async def await_children(self, news: asyncio.Event, until: int) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout((until - self.now()) / SECOND):  # wait_for may lose a cancel
                await news.wait()

    async def child_answers(self, parent: str, after: int) -> list[Answer]:
        bounds = {"after": after, "limit": ANSWERS_AT_ONCE}
        rows = await self.pool.query("read_child_answers", parent=parent, **bounds)
        return [
            Answer(id, number, holder, refusal, e.decode_journal(bodies))
            for id, number, holder, refusal, bodies in rows
        ]

    async def state(self, lane: str) -> StateRow:
        for version, *fields in await self.pool.query("read_state", lane=lane):
            if version != 1:
                raise Conflict("a newer release of Keylane has stored its key's state")
            return StateRow(*fields)
        return StateRow()

    async def inherit_emits(self, records: list[Emit]) -> list[Outgoing]:
        by_id = {each.id: each for each in records}
        rows = await self.pool.query(
            "inherit_emits",
            run_id=records[0].run_id,
            agent=records[0].agent,
            ids=[each.id for each in records],
            topics=[each.topic for each in records],
            ats=[each.at for each in records],
        )
        return [
            emits.receipt(by_id[id], "rejected" if rejected else "waiting", keyless)
            for id, rejected, keyless in rows
        ]

    async def agent_named(self, name: str) -> Agent | None:
        if name not in self.agents:
            await self._read_names()
        return self.agents.get(name)

    async def _read_names(self) -> None:
        self.know(Names(dict(await self.pool.query("read_renames"))))

    def know(self, names: Names) -> None:
        self.names = names
        self.agents |= names.agents(self.project)

    async def definition(self, deployment: str, agent: str) -> Definition:
        await self._read_names()  # that deployment may have renamed a sequence's member
        rows = await self.pool.query("read_definition", deployment=deployment, agent=agent)
        return stored_definition(rows[0][0] if rows else None)


class WorkerHost(DatabaseHost):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.lease = Lease(self.settings, self.project.deployment, self.worker)
        self.writer = Writer(self.settings, self.worker)
        self.limits = self.lines = WatchedLimits(self.pool)

    def now(self) -> int:
        return time.time_ns() // 1000 + self.lease.clock_offset

    def commit(self, change: Change) -> asyncio.Future[None]:
        return self.writer.submit(change)

    async def confirm_lease(self) -> None:
        while not self.lease.valid:
            await asyncio.sleep(0.02)
