"""The receipts that a run sends. They carry names, times and digests, and never users' data."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from keylane.clock import SECOND, to_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Outgoing
from keylane.journal.record import Record
from keylane.journal.values import digest
from keylane.messages import receipts
from keylane.scrubbing import scrub

# A timer's wait is reported as ending this much later, so that waking from it is not overdue.
WAKING_TIME = 5 * SECOND
NO_DEADLINE = 100 * 365 * 86400 * SECOND
MAX_MILESTONES = 16  # of one run's `progress()` calls between two reports
# A woken run that has had no slot for this long is reported as waiting for one.
SLOT_NOTICE = 2 * SECOND
_QUARANTINE = "quarantine"
_SLOT = "slot"

_encode = msgspec.json.Encoder().encode


class ReceiptBuilder:
    # The worker sets these while it executes the run.
    expects: tuple[str, ...] | None = None
    stuck_after: float | None = None
    deadline: int | None = None
    heard_at = 0  # of the latest receipt that shows the run is not silent
    _deadline_sent: int | None = None

    def __init__(self, record: Record, stamp: Callable[[], int]) -> None:
        self._record = record
        self._stamp = stamp
        self._key = receipts.receipt_key(record.event.agent, record.event.run_id)
        self._reported: dict[str, object] = {}
        self.outgoing: list[Outgoing] = []

    def _send(self, kind: type[receipts.Receipt], at: int, **fields: Any) -> None:
        event = self._record.event
        if kind is not receipts.Effect:
            self.heard_at = at
        receipt = kind(
            v=1, workflow_id=event.agent, run_id=event.run_id, at=to_datetime(at), **fields
        )
        self.outgoing.append(("health", self._key, _encode(receipt)))

    def running(self, at: int) -> None:
        """This counts as progress, so it is sent only when the run has earned that."""
        self._deadline_sent = self.deadline
        self._send(
            receipts.Status,
            at,
            status="running",
            expects=self.expects,
            stuck_after=self.stuck_after,
            deadline=to_datetime(self.deadline) if self.deadline else None,
        )

    def heartbeat(self) -> None:
        self._send(receipts.Heartbeat, self._stamp())

    def ended(self, entry: e.Ended) -> None:
        self._send(receipts.Status, entry.at, status=entry.status)

    def effect(self, step: e.StepState, at: int) -> None:
        fields = {
            "operation_id": step.asked.operation_id,
            "target": step.asked.name,
            "state": step.effect,
            "evidence": step.evidence,
        }
        self._send(receipts.Effect, at, **fields)
        event = self._record.event
        if step.origin not in (None, event.run_id) and step.effect in ("verified", "none"):
            assert step.origin
            self.outgoing.append(effect_receipt(event.agent, step.origin, at, **fields))

    def delivered(self, entry: e.Delivered) -> None:
        self._send(
            receipts.Deliverable,
            entry.at,
            check=entry.check,
            passed=entry.passed,
            method="deterministic" if entry.confidence is None else "judged",
            confidence=entry.confidence,
            evidence=entry.evidence,
        )

    def wait_opened(self, wait: e.Opened) -> None:
        if wait.kind == "effect":  # its effect receipt says more
            return
        assert wait.deadline is not None
        timer = wait.kind not in ("approval", "signal")
        self._send(
            receipts.Wait,
            wait.at,
            wait_id=wait.token,
            state="open",
            owner=wait.owner or ("keylane" if timer else "anyone"),
            deadline=to_datetime(wait.deadline + WAKING_TIME * timer),
            resume_token=wait.token,
        )

    def wait_closed(self, wait: e.Opened, decision: e.Decision) -> None:
        if wait.kind != "effect":
            self._send(receipts.Wait, self._stamp(), wait_id=wait.token, state="closed")
        if self._record.advancing and decision.outcome != "withdrawn":
            self._record.advancing = False
            self.running(self._stamp())

    def slot_taken(self) -> None:
        self._send(receipts.Wait, self._stamp(), wait_id=_SLOT, state="closed")

    def quarantine(self, state: str) -> None:
        """A wait with no deadline, in a run that is past its own: that is what reads as stuck.

        Its other waits cannot end meanwhile, so they are not reported as valid.
        """
        for wait in self._record.open_waits():
            if state == "closed":
                self.wait_opened(msgspec.structs.replace(wait, at=self._stamp()))
            elif wait.kind != "effect":
                self._send(receipts.Wait, self._stamp(), wait_id=wait.token, state="closed")
        if state == "open":
            self.deadline = self._stamp()
            self.running(self._stamp())
        else:  # a status cannot take a deadline back, only move it
            self.deadline = self.deadline or self._stamp() + NO_DEADLINE
        self._send(
            receipts.Wait,
            self._stamp(),
            wait_id=_QUARANTINE,
            state=state,
            owner="operator",
            resume_token=self._record.event.run_id,
        )

    def step_finished(self, name: str, entry: e.Finished) -> None:
        self._send(receipts.Progress, entry.at, milestone=name, value=entry.mark)
        self._renew_deadline()

    def note_progress(self, milestone: str, value: object) -> None:
        """Called from users' threads. Only the latest value of each milestone is kept."""
        if milestone in self._reported or len(self._reported) < MAX_MILESTONES:
            self._reported[milestone] = value

    def send_progress(self) -> None:
        if not self._reported:
            return
        for milestone in list(self._reported):
            value = self._reported.pop(milestone)
            name = scrub(milestone if _is_name(milestone) else ascii(milestone))[:100]
            shown = (
                value if _is_number(value) else _salted(self._record.seed, ascii(value).encode())
            )
            if self._record.remember((name, shown)):
                self._send(receipts.Progress, self._stamp(), milestone=name, value=shown)
                self._renew_deadline()

    def _renew_deadline(self) -> None:
        """Each wait moves the deadline, and only a status can say so."""
        if self.deadline != self._deadline_sent and self._record.advancing:
            self.running(self._stamp())


def _salted(seed: str | None, *parts: bytes) -> str:
    return digest((seed or "").encode(), *parts)[:16]


def step_mark(
    seed: str | None, name: str, request: str | None, failure: str | None, answer: bytes
) -> str:
    """A step as progress: the same call with the same answer makes none."""
    return _salted(seed, f"{name}/{request}/{failure}".encode(), answer)


def _is_name(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= 100 and text.isprintable()


def _is_number(value: object) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (
        type(value) is float and math.isfinite(value)
    )


def effect_receipt(agent: str, run_id: str, at: int, **fields: Any) -> Outgoing:
    """An effect receipt for a run that has ended."""
    receipt = receipts.Effect(v=1, workflow_id=agent, run_id=run_id, at=to_datetime(at), **fields)
    return "health", receipts.receipt_key(agent, run_id), _encode(receipt)


def slot_receipt(agent: str, run_id: str, at: int, deadline: int) -> Outgoing:
    """For a woken run whose agent has no free slot. No worker has it, so none speaks for it."""
    receipt = receipts.Wait(
        v=1,
        workflow_id=agent,
        run_id=run_id,
        at=to_datetime(at),
        wait_id=_SLOT,
        state="open",
        owner="keylane",
        deadline=to_datetime(deadline),
        resume_token=_SLOT,
    )
    return "health", receipts.receipt_key(agent, run_id), _encode(receipt)
