"""What a deploy would do to the open runs. It replays them, and calls and stores nothing."""

import asyncio
from collections.abc import Iterator
from functools import cache
from typing import Any, cast

import msgspec

from keylane import clock
from keylane.agents.code import run_agent
from keylane.artifacts.store import Artifacts
from keylane.engine import deploys
from keylane.engine.execution import Execution
from keylane.engine.host import Host
from keylane.engine.values import StoreWaitEnded
from keylane.errors import Unreachable
from keylane.journal.entries import decode_journal
from keylane.journal.logs import listen_to
from keylane.journal.record import DOES_NOT_FOLD, Record
from keylane.journal.recorder import Recorder
from keylane.messages.agents import PreviewedRuns
from keylane.operations.queries import rows_of
from keylane.project.model import Project
from keylane.project.plan import Definition, stored_definition
from keylane.store.database import Database
from keylane.store.renames import read_names

PAGE = 100
STORE_SECONDS = 10
REMOVED = ["its agent was removed"]


class _Reader:
    """The part of a `Host` that a replay uses."""

    sessions = None
    now = staticmethod(clock.now)

    def __init__(self, db: Database, artifacts: Artifacts, project: Project) -> None:
        self.project, self.artifacts = project, artifacts
        self.names = read_names(db).after(project, [])
        self._read = cache(lambda **whose: rows_of(db, "read_definition", **whose))

    async def definition(self, deployment: str, agent: str) -> Definition:
        rows = self._read(deployment=deployment, agent=agent)
        return stored_definition(rows[0].definition if rows else None)


def preview(db: Database, artifacts: Artifacts, project: Project) -> list[PreviewedRuns]:
    """The open runs, counted by agent and by what would become of them."""
    listen_to(project.directory)
    host = _Reader(db, artifacts, project)
    agents, counts = host.names.agents(project), dict[tuple[str, ...], PreviewedRuns]()

    def count(row: Any, reasons: list[str], runs: int) -> None:
        name = agents[row.agent].name if row.agent in agents else row.agent
        outcome: Any = "quarantined" if reasons else "passes"
        first = PreviewedRuns(name, outcome, 0, reasons, row.run_id)
        counts.setdefault((name, *reasons), first).runs += runs

    async def examine(row: Any) -> list[str]:
        try:
            record = Record(decode_journal(row.bodies))
        except (msgspec.DecodeError, *DOES_NOT_FOLD):
            return ["this Keylane cannot read its record"]
        if not record.seed:
            return []
        execution = Execution(cast(Host, host), agents[row.agent], Recorder(record, host.now, None))
        values = execution.values
        values.deadline = execution.loop.time() + STORE_SECONDS
        try:
            return (await deploys.examine(execution, run_agent, thorough=True)).reasons
        except StoreWaitEnded as ended:
            raise Unreachable(f"The artifact store does not answer: {ended}") from None

    for row in rows_of(db, "count_unstarted"):
        count(row, [] if row.agent in agents else REMOVED, row.runs)
    with asyncio.Runner() as runner:
        for row in _started(db):
            reasons = runner.run(examine(row)) if row.agent in agents else REMOVED
            stays = ["it is quarantined now", deploys.FITS] if row.quarantined else []
            count(row, reasons or stays, 1)
    return sorted(counts.values(), key=lambda each: (each.agent_name, -each.runs))


def _started(db: Database) -> Iterator[Any]:
    after = ""
    while page := rows_of(db, "list_started", after=after, limit=PAGE):
        yield from page
        after = page[-1].run_id
