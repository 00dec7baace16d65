"""What a run needs from the process that executes it: a worker, or `keylane.testing`."""

import asyncio
from typing import Protocol

from keylane.artifacts.store import Artifacts
from keylane.calls.call import Processes
from keylane.calls.executor import CallExecutor
from keylane.calls.limits import Limits
from keylane.engine.child_rows import Answer
from keylane.journal.changes import Change, Emit, Outgoing
from keylane.journal.conversation.deferrals import Known
from keylane.journal.entries import Decision, Row
from keylane.journal.sessions import SessionStore
from keylane.journal.state.rows import StateRow
from keylane.messages.conversations import Models
from keylane.project.model import Agent, Project
from keylane.project.plan import Definition
from keylane.project.renames import Names


class Host(Protocol):
    worker: int  # the lease owner
    project: Project
    names: Names
    lease_seconds: float
    max_journal_bytes: int
    artifacts: Artifacts
    executor: CallExecutor
    processes: Processes
    models: Models
    sessions: SessionStore
    limits: Limits

    def now(self) -> int: ...

    async def sleep(self, seconds: float) -> None:
        """Let that much time pass, while the run keeps this worker."""

    def commit(self, change: Change) -> asyncio.Future[None]:
        """Store a change, after all earlier ones."""

    async def confirm_lease(self) -> None:
        """Return once it is certain that nobody else has this worker's runs."""

    async def decision(self, token: str) -> Decision | None:
        """How a wait was decided. One that is undecided past its deadline expires now."""

    async def decisions(self, run_id: str, tokens: list[str]) -> dict[str, Decision]:
        """Those of these waits, and of any other that the run has yet to close. None expires."""

    async def approvals_of(self, call: str) -> list[Known]:
        """Those that outlive their runs, by the digest of their call. The newest comes first."""

    async def tools_put_off(self, prefix: str) -> list[str]:
        """The tools of those whose digest begins so."""

    async def journal(self, run_id: str) -> list[Row]:
        """Another run's journal. It is empty if that run is no longer kept."""

    async def child_id(self, id: str) -> str | None:
        """The run id of the child that was asked for under this id, if one was."""

    async def child_links(self, prefix: str) -> list[str]:
        """The ids of children that begin so."""

    async def children_with_approvals(self, parent: str) -> list[str]:
        """The ids of those that it awaits, and that wait for an approval."""

    async def await_children(self, news: asyncio.Event, until: int) -> None:
        """For a call that waits for a child. It may return early."""

    async def child_answers(self, parent: str, after: int) -> list[Answer]:
        """Of the children that it awaits: the next `ANSWERS_AT_ONCE` with a higher number."""

    async def state(self, lane: str) -> StateRow:
        """For the run that has the lane's key."""

    async def inherit_emits(self, records: list[Emit]) -> list[Outgoing]:
        """Receipts for those of a run's inherited records that are unwritten. More will follow."""

    async def agent_named(self, name: str) -> Agent | None:
        """The project's agent that has, had or was later given this name."""

    async def definition(self, deployment: str, agent: str) -> Definition:
        """What an agent was in another deployment."""
