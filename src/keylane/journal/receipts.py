"""Which receipts a run on the engine sends, and when."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from keylane.clock import SECOND, to_datetime
from keylane.journal import entries as e
from keylane.journal.builders import ReceiptBuilder, salted
from keylane.journal.changes import Outgoing
from keylane.journal.effects import remedy_by_retry
from keylane.journal.record import Record
from keylane.messages import receipts
from keylane.project.spec import AgentSpec, Health
from keylane.scrubbing import scrub

# A timer's wait is reported as ending this much later, so that waking from it is not overdue.
WAKING_TIME = 5 * SECOND
NO_DEADLINE = 100 * 365 * 86400 * SECOND
REMEMBERED_MARKS = 256
MAX_MILESTONES = 16  # of one run's `progress()` calls between two reports
# A woken run that has had no slot for this long is reported as waiting for one.
SLOT_NOTICE = 2 * SECOND
_SLOT = "slot"
_CHECK = "check"


class RunReporter(ReceiptBuilder):
    _health: Health | None = None  # the terms of its `running` status, from `started`
    deadline: int | None = None
    _deadline_sent: int | None = None

    def __init__(self, record: Record, stamp: Callable[[], int]) -> None:
        super().__init__(record.event.agent, record.event.run_id)
        self._record = record
        self._stamp = stamp
        self.reported: dict[str, object] = {}  # by `progress()`, and not yet sent
        self._marks: dict[object, None] = {}
        for mark in record.marks:
            self._remember(mark)
        self.advancing = record.advancing  # it has made progress since its last wait

    def started(self, spec: AgentSpec, fresh: bool, released: bool, woken: bool) -> None:
        """For a `Started` entry: of a `fresh` plan, after a quarantine, or after a suspension."""
        record, self._health, self._deadline_sent = self._record, spec.health, None
        if spec.timeout:
            self.deadline = record.last_at + int(spec.timeout * SECOND) - record.spent
        if released:
            self.quarantine("closed")
        # A run that is woken reports when its wait closes. Losing a worker is no progress.
        if fresh or released or (self.advancing and not (woken and record.has_open_waits)):
            self.advancing = True
            self._running()
        else:
            self.heartbeat()

    def _running(self) -> None:
        """Health takes this status for progress, so a run that is merely alive sends none."""
        self._deadline_sent = self.deadline
        self.running(self._stamp(), self._health, self.deadline)

    def heartbeat(self) -> None:
        self.send(receipts.Heartbeat, self._stamp())

    def step_effect(self, step: e.StepState, at: int) -> None:
        fields, event = (at, step.asked, step.effect, step.evidence), self._record.event
        self.effect(*fields, remedy_by_retry(step.safety) if step.effect == "unknown" else None)
        if step.origin and step.origin != event.run_id and step.effect in ("verified", "none"):
            self.outgoing.append(ReceiptBuilder(event.agent, step.origin).effect(*fields))

    def delivered(self, entry: e.Delivered) -> None:
        if not entry.answered:  # it takes back its promise, so that nothing is overdue
            names = (entry.check,)
            self.send(receipts.Status, entry.at, status="running", expects=(), unanswered=names)
            return
        self.send(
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
        if wait.kind == "child":  # see `child_awaited`
            return
        assert wait.deadline is not None
        timer = wait.kind not in e.DECIDED_OUTSIDE
        owner = receipts.LIMIT_OWNER + wait.limit if wait.limit else wait.owner
        self.send(
            receipts.Wait,
            wait.at,
            wait_id=wait.token,
            state="open",
            owner=owner or ("keylane" if timer else "anyone"),
            deadline=to_datetime(wait.deadline + WAKING_TIME * timer),
            resume_token=wait.token,
            outlives=wait.outlives,
        )

    def wait_closed(self, wait: e.Opened, decision: e.Decision) -> None:
        if wait.kind not in ("effect", "child"):
            self.send(receipts.Wait, self._stamp(), wait_id=wait.token, state="closed")
        if wait.limit and decision.outcome != "withdrawn":
            self._running()  # the run did not choose to wait, so the time is not held against it
        elif self.advancing and decision.outcome != "withdrawn":
            self.advancing = False
            self._running()

    def child_awaited(self, link: str, agent: str, child: str) -> None:
        """Health keeps this wait valid for as long as that run is healthy."""
        at, event = self._stamp(), self._record.event
        terms = {"owner": receipts.CHILD_OWNER + child, "deadline": receipts.WHILE_HEALTHY}
        self.send(receipts.Wait, at, wait_id=link, state="open", resume_token=link, **terms)
        parent = {"parent_workflow_id": event.agent, "parent_run_id": event.run_id}
        told = ReceiptBuilder(agent, child).send(receipts.Awaited, at, wait_id=link, **parent)
        self.outgoing.append(told)

    def child_left(self, link: str, in_call: bool = False) -> None:
        """A call goes on afterwards, and the time that it waited is not held against it."""
        self.send(receipts.Wait, self._stamp(), wait_id=link, state="closed")
        if in_call:
            self.send(receipts.Progress, self._stamp(), milestone="child", value=link)

    def check_paused(self, until: int | None) -> None:
        """Between two tries of the deliverable check. None ends the pause."""
        if until is None:
            self.send(receipts.Wait, self._stamp(), wait_id=_CHECK, state="closed")
            self.send(receipts.Progress, at := self._stamp(), milestone=_CHECK, value=at)
            return
        terms = {"owner": "keylane", "deadline": to_datetime(until + WAKING_TIME)}
        self.send(
            receipts.Wait, self._stamp(), wait_id=_CHECK, state="open", resume_token=_CHECK, **terms
        )

    def slot_taken(self) -> None:
        self.send(receipts.Wait, self._stamp(), wait_id=_SLOT, state="closed")

    def quarantine(self, state: str) -> None:
        """A wait with no deadline, in a run that is past its own: that is what reads as stuck.

        Its other waits cannot end meanwhile, so they are not reported as valid.
        """
        links = {step.wait: step.asked.operation_id for step in self._record.steps}
        for wait in self._record.open_waits():
            link = wait.child and links.get(wait.token)
            if link and state == "closed":
                self.child_awaited(link, wait.owner or "", wait.child or "")
            elif link:
                self.child_left(link)
            elif state == "closed":
                self.wait_opened(msgspec.structs.replace(wait, at=self._stamp()))
            elif wait.kind != "effect":
                self.send(receipts.Wait, self._stamp(), wait_id=wait.token, state="closed")
        if state == "open":
            self.deadline = self._stamp()
            self._running()
        else:  # a status cannot take a deadline back, only move it
            self.deadline = self.deadline or self._stamp() + NO_DEADLINE
        self.send(
            receipts.Wait,
            self._stamp(),
            wait_id=receipts.QUARANTINE_WAIT,
            state=state,
            owner=receipts.QUARANTINE_OWNER,
            resume_token=self._record.event.run_id,
        )

    def step_finished(self, asked: e.Asked, entry: e.Finished) -> None:
        self._remember(entry.mark)
        self.progress(asked, entry)
        self._renew_deadline()

    def send_progress(self) -> None:
        if not self.reported:
            return
        for milestone in list(self.reported):
            value = self.reported.pop(milestone, None)
            name = scrub(_name(milestone))[:100]
            shown = value if _is_number(value) else salted(self._record.seed, _text(value).encode())
            if self._remember((name, shown)):
                self.send(receipts.Progress, self._stamp(), milestone=name, value=shown)
                self._renew_deadline()

    def _remember(self, mark: object) -> bool:
        """Note a piece of progress, and say whether it is new."""
        if mark in self._marks:
            return False
        self._marks[mark] = None
        if len(self._marks) > REMEMBERED_MARKS:
            del self._marks[next(iter(self._marks))]
        self.advancing = True
        return True

    def _renew_deadline(self) -> None:
        """Each wait moves the deadline, and only a status can say so."""
        if self.deadline != self._deadline_sent and self.advancing:
            self._running()


def note_progress(reported: dict[str, object], milestone: str, value: object) -> None:
    """Called from users' threads. Only the latest value of each milestone is kept."""
    if milestone in reported or len(reported) < MAX_MILESTONES:
        reported[milestone] = value


def plain_progress(milestone: object, value: object) -> tuple[str, object]:
    """As it can go to another process."""
    return _name(milestone), value if _is_number(value) else _text(value)


def _text(value: object) -> str:
    """Whatever the value. A number of over 4,300 digits has no decimal form."""
    try:
        return hex(value) if type(value) is int else ascii(value)
    except BaseException:
        return type(value).__name__


def _name(milestone: object) -> str:
    if isinstance(milestone, str) and 0 < len(milestone) <= 100 and milestone.isprintable():
        return str.__str__(milestone)
    return _text(milestone)


def _is_number(value: object) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (
        type(value) is float and math.isfinite(value)
    )


def effect_receipt(agent: str, run_id: str, at: int, **fields: Any) -> Outgoing:
    """An effect receipt for a run that has ended."""
    return ReceiptBuilder(agent, run_id).send(receipts.Effect, at, **fields)


def approval_receipt(agent: str, run_id: str, token: str, at: int) -> Outgoing:
    """Closes a wait that outlives its run."""
    builder = ReceiptBuilder(agent, run_id)
    return builder.send(receipts.Wait, at, wait_id=token, state="closed", outlives=True)


def slot_receipt(agent: str, run_id: str, at: int, deadline: int) -> Outgoing:
    """For a woken run whose agent has no free slot. No worker has it, so none speaks for it."""
    terms = {"owner": "keylane", "deadline": to_datetime(deadline), "resume_token": _SLOT}
    return ReceiptBuilder(agent, run_id).send(
        receipts.Wait, at, wait_id=_SLOT, state="open", **terms
    )
