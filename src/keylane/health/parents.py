"""What a child's verdict means for the run that awaits it.

The aggregator says so with a receipt for the parent's wait. Each bears the time at which that wait
opened, plus a microsecond for every word so far. So the latest word wins, and none reopens a wait
that the parent has closed.
"""

from collections import deque
from datetime import datetime, timedelta
from zlib import crc32

from msgspec import Struct

from keylane.health.evidence import Awaiter, Evidence, fold
from keylane.health.rules import Assessment, verdict
from keylane.messages.receipts import CHILD_OWNER, WHILE_HEALTHY, Awaited, Receipt, Wait
from keylane.messages.results import ENDED
from keylane.messages.verdicts import NEEDS_PERSON

# For a parent to go on, once its child has ended.
WAKING_TIME = timedelta(seconds=60)
_TICK = timedelta(microseconds=1)
_MOST_ROUNDS = 100
_STATES = {"stuck": "is stuck", "uncertain_effect": "has an uncertain effect"}


Ids = tuple[str, str]  # of a workflow and a run


class Told(Struct, array_like=True, frozen=True, gc=False):
    """The last word that a parent was sent. Until the first, its child is healthy."""

    opened_at: datetime
    at: datetime
    digest: int = 0


def news(
    ids: Ids, evidence: Evidence, assessment: Assessment, before: dict[str, Told]
) -> tuple[dict[str, Told], list[Receipt]]:
    """What its parents will have been told, and the receipts that it takes."""
    told: dict[str, Told] = {}
    words: list[Receipt] = []
    heir = evidence.continued_in[1] if evidence.continued_in and evidence.status in ENDED else ""
    for name, parent in (evidence.parents or {}).items():
        last = before.get(name)
        if last is None or last.opened_at != parent.at:
            last = Told(parent.at, parent.at)
        trouble, deadline = "", None
        if evidence.status not in ENDED:
            trouble = _trouble(ids[1], assessment)
        elif not heir:
            deadline = max(parent.at, evidence.status_at or parent.at) + WAKING_TIME
        digest = crc32(f"{trouble}{deadline or ''}{heir}".encode())
        if digest != last.digest:
            last = Told(parent.at, last.at + _TICK, digest)
            words.append(_word(parent, last.at, heir or ids[1], trouble, deadline))
            words += [_handed_on(parent, last.at, ids[0], heir)] if heir else []
        told[name] = last
    return told, words


def _trouble(run_id: str, assessment: Assessment) -> str:
    if assessment.verdict not in NEEDS_PERSON:
        return ""
    state = _STATES.get(assessment.verdict, "is uncertain")
    return assessment.trouble or f"run {run_id} {state}: {assessment.reason}"


def _word(parent: Awaiter, at: datetime, child: str, trouble: str, until: datetime | None) -> Wait:
    return Wait(
        v=1,
        workflow_id=parent.workflow_id,
        run_id=parent.run_id,
        at=at,
        wait_id=parent.wait_id,
        state="open",
        owner=CHILD_OWNER + child,
        deadline=until or WHILE_HEALTHY,
        resume_token=parent.wait_id,
        trouble=trouble,
    )


def _handed_on(parent: Awaiter, at: datetime, workflow_id: str, heir: str) -> Awaited:
    """The run that has collected or restarted the child now answers for it."""
    return Awaited(
        v=1,
        workflow_id=workflow_id,
        run_id=heir,
        at=at,
        parent_workflow_id=parent.workflow_id,
        parent_run_id=parent.run_id,
        wait_id=parent.wait_id,
    )


def tell_all(runs: dict[Ids, Evidence], now: datetime) -> None:
    """What the aggregator does through its topic, for runs that are all at hand."""
    told: dict[Ids, dict[str, Told]] = {}
    pending = deque(ids for ids, evidence in runs.items() if evidence.parents)
    for _ in range(_MOST_ROUNDS * len(runs)):  # a file may hold a cycle
        if not pending:
            return
        evidence = runs[ids := pending.popleft()]
        if evidence.parents and evidence.latest_at:
            told[ids], words = news(ids, evidence, verdict(evidence, now), told.get(ids, {}))
            for word in words:
                if (other := (word.workflow_id, word.run_id)) in runs:
                    fold(runs[other], [word])
                    pending.append(other)


def is_word(receipt: Receipt) -> bool:
    return type(receipt) is Wait and receipt.trouble is not None


def is_trouble(receipt: Receipt) -> bool:
    return type(receipt) is Wait and bool(receipt.trouble)
