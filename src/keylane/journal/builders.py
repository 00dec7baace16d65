"""The entries, receipts and results that both the engine and the fast path store."""

from typing import Any

import msgspec
from msgspec import Raw

from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Outgoing
from keylane.journal.values import digest
from keylane.messages import receipts
from keylane.messages.commands import Event, Finish
from keylane.messages.dispatch import Admit
from keylane.messages.results import NO_USAGE, Result, RunUsage
from keylane.messages.verdicts import Remedy
from keylane.project.spec import Health
from keylane.project.tools import Tool

_encode = msgspec.json.Encoder().encode


def attempted(at: int, step: int, tool: Tool, request: e.Stored | None) -> e.Advanced:
    declared = tool.declaration
    effect: Any = None if declared.read_only else "attempted"
    terms = declared.safety, declared.settle
    return e.Advanced(at, step, "attempted", effect, *terms, request, undoes=tool.undoes)


def verified(
    at: int, step: int, wrote: bool, evidence: str, result: e.Stored, **more: Any
) -> e.Advanced:
    effect: Any = "verified" if wrote else None
    return e.Advanced(at, step, "verified", effect, result=result, evidence=evidence, **more)


def salted(seed: str | None, *parts: bytes) -> str:
    return digest((seed or "").encode(), *parts)[:16]


def mark(seed: str | None, asked: e.Asked, result: e.Stored, failure: e.Failure | None) -> str:
    """A step as progress: the same call with the same answer makes none."""
    result = result.exact or result
    content = result.artifact or result.file
    answer = content.sha256.encode() if content else bytes(result.json)
    return salted(seed, f"{asked.name}/{asked.digest}/{failure}".encode(), answer)


class ReceiptBuilder:
    """Gathers one run's receipts. They carry names, times and digests, and never users' data."""

    heard_at = 0  # of the latest receipt that shows the run is not silent

    def __init__(self, agent: str, run_id: str) -> None:
        self._agent, self._run_id = agent, run_id
        self._key = receipts.receipt_key(agent, run_id)
        self.outgoing: list[Outgoing] = []

    def take(self) -> list[Outgoing]:
        outgoing, self.outgoing = self.outgoing, []
        return outgoing

    def send(self, kind: type[receipts.Receipt], at: int, **fields: Any) -> Outgoing:
        if kind is not receipts.Effect:
            self.heard_at = at
        agent, run_id = self._agent, self._run_id
        return self._add(kind(v=1, workflow_id=agent, run_id=run_id, at=to_datetime(at), **fields))

    def _add(self, receipt: receipts.Receipt) -> Outgoing:
        self.outgoing.append(record := ("health", self._key, _encode(receipt)))
        return record

    def running(self, at: int, health: Health | None, deadline: int | None = None) -> None:
        self.send(
            receipts.Status,
            at,
            status="running",
            expects=(health.deliverable,) if health and health.deliverable else None,
            stuck_after=health and health.stuck_after,
            deadline=to_datetime(deadline) if deadline else None,
        )

    def effect(
        self,
        at: int,
        asked: e.Asked,
        state: receipts.EffectState,
        evidence: str | None,
        remedy: Remedy | None = None,
    ) -> Outgoing:
        return self._add(
            receipts.Effect(
                v=1,
                workflow_id=self._agent,
                run_id=self._run_id,
                at=to_datetime(at),
                operation_id=asked.operation_id or "",
                target=asked.name,
                state=state,
                evidence=evidence,
                remedy=remedy,
            )
        )

    def progress(self, asked: e.Asked, outcome: e.Finished) -> None:
        self.heard_at = outcome.at
        self._add(
            receipts.Progress(
                v=1,
                workflow_id=self._agent,
                run_id=self._run_id,
                at=to_datetime(outcome.at),
                milestone=asked.name,
                value=outcome.mark or "",
            )
        )

    def ended(self, admission: Admit, ended: e.Ended, result: Result) -> None:
        """Its last receipt, and the command that frees its key."""
        self.send(receipts.Status, ended.at, status=ended.status, continued_in=ended.restarted_by)
        self.outgoing.append(finish_command(admission, result, ended.output.types))


def result(
    event: Event, ended: e.Ended, output: Any, started_at: int | None, usage: RunUsage = NO_USAGE
) -> Result:
    return Result(
        run_id=event.run_id,
        agent_name=event.agent,
        key=event.result_key(),
        tenant=event.tenant,
        status=ended.status,
        output=output,
        error=ended.error,
        started_at=to_datetime(started_at) if started_at else None,
        ended_at=to_datetime(ended.at),
        token_usage=usage,
        context=event.context(),
        source=event.source,
    )


def finish_command(admission: Admit, result: Result, types: str | None = None) -> Outgoing:
    event = admission.event
    finish = Finish(
        lane=event.lane,
        seq=admission.seq,
        run_id=event.run_id,
        result=Raw(_encode(result)),
        source_key=event.source_key,
        key_schema=event.key_schema,
        trace=event.trace,
        types=types,
        restarted=True if "restarted_by" in result.context else msgspec.UNSET,
    )
    return "commands", event.lane.encode(), _encode(finish)
