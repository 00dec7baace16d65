"""The checks before a run goes on, and the operator's choices for one that fails them."""

import asyncio
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Raw, structs

from keylane.engine import deploys, migration, standing
from keylane.engine.execution import AgentCode, Execution
from keylane.engine.kept_state import keeping
from keylane.engine.signals import taking
from keylane.journal import emits
from keylane.journal import entries as e
from keylane.journal.record import DOES_NOT_FOLD, Record
from keylane.journal.values import decode, encode


class Quarantine(Exception):
    def __init__(self, reasons: list[str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


async def prepare(execution: Execution, code: AgentCode) -> bool:
    """Make the record ready for a replay, or raise `Quarantine`. Says if its code is another."""
    record, migrated = execution.record, bool(execution.record.choice)
    secrets = (name for agent in execution.agent.with_members() for name in agent.spec.secrets)
    reasons = [f"the secret {name} is not set" for name in secrets if not os.environ.get(name)]
    if record.seed and execution.recorder.journal_bytes > execution.host.max_journal_bytes:
        reasons.append(
            f"its journal is larger than {execution.host.max_journal_bytes // 2**20} MiB: abort "
            "it, or raise KEYLANE_MAX_JOURNAL_MB and migrate it"
        )
    if record.seed and not record.choice:
        migrated, changes = await deploys.examine(execution, code)
        reasons += [*changes, *await changed_files(record.steps)]
    if reasons:
        raise Quarantine(reasons)
    if execution.agent.spec.state and not record.state and (unfit := await keeping.read(execution)):
        raise Quarantine(unfit)
    if record.event.retry_of and not record.has_ledger:
        await _inherit(execution, record.event.retry_of)
    if record.replanning:
        migration.rewrite(execution, [])
        await standing.pair_off(execution)
    elif record.choice:
        await _pin_files_again(execution)
        if function := record.choice.detail.get("function"):
            await migration.migrate(execution, function)
    if (record.steps or record.inherited) and (lost := await deploys.fetch_artifacts(execution)):
        raise Quarantine(lost)
    return migrated


def file_digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


async def _digest_now(path: str) -> str | None:
    try:
        return await asyncio.to_thread(file_digest, path)
    except OSError:
        return None


def _pinned(steps: Iterable[e.StepState]) -> list[tuple[e.StepState, e.Finished]]:
    return [
        (step, step.finished)
        for step in steps
        if step.asked.kind == "file" and step.finished and not step.finished.failure
    ]


async def changed_files(steps: Iterable[e.StepState]) -> list[str]:
    reasons = []
    for step, outcome in _pinned(steps):
        found = await _digest_now(step.asked.name)
        if found != decode(outcome.result.json):
            reasons.append(f"the file {step.asked.name} {'changed' if found else 'is missing'}")
    return reasons


async def _pin_files_again(execution: Execution) -> None:
    """To migrate is to accept the files as they are now."""
    record = execution.record
    if not (pinned := _pinned(record.steps)):
        return
    steps = list(record.steps)
    for step, outcome in pinned:
        found = e.Stored(Raw(encode(await _digest_now(step.asked.name), "a digest")))
        steps[outcome.step] = structs.replace(step, finished=structs.replace(outcome, result=found))
    execution.recorder.add(e.Rewritten(execution.recorder.stamp(), steps, []))


async def _inherit(execution: Execution, retry_of: str) -> None:
    rows = await execution.host.journal(retry_of)
    if not rows:
        raise Quarantine(
            [f"the run that it is linked from, {retry_of}, is no longer kept: abort it"]
        )
    try:
        earlier = Record(rows)
    except DOES_NOT_FOLD:  # a salvaged ledger might lack a write, which would then be made again
        raise Quarantine(
            [f"the run that it is linked from, {retry_of}, has a damaged journal: abort it"]
        ) from None
    calls = [earlier.inheritable(call) for call in earlier.writes()]
    if records := emits.as_inherited(execution.record.event, calls):
        receipts = await execution.host.inherit_emits(records)
        execution.recorder.reporter.outgoing += receipts
    execution.recorder.add(e.Inherited(execution.recorder.stamp(), calls, earlier.interrupted))
    taking.inherit(execution.recorder, earlier)
    execution.values.secrets |= execution.record.secrets()
    standing.dispute(execution, earlier)
    await standing.pair_off(execution)
