"""Runs the deliverable check of a completed run again, at an operator's request."""

from collections.abc import Awaitable, Callable
from typing import Any

import structlog

from keylane.artifacts.folder import ArtifactError
from keylane.engine import deliverable
from keylane.engine.execution import Execution
from keylane.engine.host import Host
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder

log = structlog.get_logger()


async def recheck(host: Host, run_id: str, note: Callable[[str, bool], Awaitable[None]]) -> None:
    """`note` is told whether the check failed."""
    if not (rows := await host.journal(run_id)):
        return
    record = Record(rows)
    if not (agent := await host.agent_named(record.event.agent)):
        log.warning("the project no longer has the agent", agent=record.event.agent, run_id=run_id)
        return
    if not (agent.deliverable and record.ended):
        log.warning("the agent has no deliverable check", agent=agent.name, run_id=run_id)
        return
    execution = Execution(host, agent, Recorder(record, host.now, host.worker))
    values = execution.values
    added: dict[str, Any] = {}
    try:
        for outcome in record.outcomes:
            if outcome.context:
                added |= values.load(await values.fetch(outcome.context))
        output = values.load(await values.fetch(record.ended.output))
    except ArtifactError as error:
        log.warning("the run cannot be checked again", run_id=run_id, cause=str(error))
        return
    await deliverable.check(execution, output, added)
    await execution.save()
    await note(run_id, record.check_failed)
