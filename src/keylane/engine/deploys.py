"""What a deploy means for a started run: what changed, and whether its stored steps still fit."""

import asyncio
from functools import lru_cache
from typing import NamedTuple

from keylane.artifacts.folder import ArtifactError
from keylane.engine.execution import AgentCode, Execution
from keylane.engine.replay import Replay
from keylane.journal import entries as e
from keylane.project import plan

FITS = "its stored steps still fit: `keylane runs migrate` lets it go on"
MISFIT = "its stored steps no longer fit"

definition_of = lru_cache(maxsize=256)(plan.definition)


class Finding(NamedTuple):
    changed: bool  # the agent is not as it was when the run last went on
    reasons: list[str]  # to quarantine the run


async def examine(execution: Execution, code: AgentCode, *, thorough: bool = False) -> Finding:
    """It calls and stores nothing. If `thorough`, the run is replayed even if nothing changed."""
    host, record, agent = execution.host, execution.record, execution.agent
    changes = barring = parts = list[str]()
    if record.deployment and record.deployment != host.project.deployment:
        was = await host.definition(record.deployment, record.event.agent)
        now = definition_of(agent)
        changes = _changes(execution, was.plan, now.plan)
        barring = _changes(execution, *(plan.without_code(it.plan, agent) for it in (was, now)))
        parts = plan.changed_parts(was.code, now.code)
    if not (changes or thorough):
        return Finding(False, [])
    if lost := await fetch_artifacts(execution):
        return Finding(bool(changes), [*barring, *lost])
    if misfit := await _misfit(execution, code, bool(changes)):
        return Finding(bool(changes), [*changes, *parts, f"{MISFIT}: {misfit}"])
    return Finding(bool(changes), [*changes, *parts, FITS] if barring else [])


def _changes(execution: Execution, *plans: dict[str, str]) -> list[str]:
    return plan.changes(*(plan.by_original_names(each, execution.host.names) for each in plans))


async def _misfit(execution: Execution, code: AgentCode, changed: bool) -> str | None:
    replay = await rehearsal(execution, code, changed)
    return replay.divergence or (replay.reworded if changed else None)


async def rehearsal(execution: Execution, code: AgentCode, changed: bool) -> Replay:
    """The code, taken as far as its stored steps lead, and then dropped."""
    trial, found = execution.record.fork(), execution.loop.create_future()
    trial.apply(e.Started(execution.recorder.stamp(), "", None, changed))

    def rehearse() -> None:
        try:
            found.set_result(execution.rehearse(code, trial))
        except Exception as fault:
            found.set_exception(fault)

    scheduled: asyncio.Handle = execution.loop.call_soon(rehearse)
    try:
        return await found  # type: ignore[no-any-return]
    finally:
        scheduled.cancel()


async def fetch_artifacts(execution: Execution) -> list[str]:
    """All that a replay may hand back. Returns what is wrong with any."""
    reasons = []
    for value in execution.record.stored_values():
        try:
            if value.artifact or value.exact:
                await execution.values.fetch(value)
            elif value.file:
                await execution.values.verify(value.file)
        except ArtifactError as error:
            reasons.append(str(error))
    return list(dict.fromkeys(reasons))
