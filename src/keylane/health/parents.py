"""What a child's verdict means for the run that awaits it.

The aggregator says so with a receipt for the parent's wait. Each bears the time at which that wait
opened, plus a microsecond for every word so far. So the latest word wins, and none reopens a wait
that the parent has closed.
"""

from datetime import datetime, timedelta

from msgspec import Struct

from keylane.health.evidence import Evidence, fold
from keylane.health.rules import Assessment, verdict
from keylane.messages.receipts import CHILD_OWNER, WHILE_HEALTHY, Receipt, Wait
from keylane.messages.results import ENDED
from keylane.messages.verdicts import NEEDS_PERSON

# For a parent to go on, once its child has ended.
WAKING_TIME = timedelta(seconds=60)
_TICK = timedelta(microseconds=1)
_STATES = {"stuck": "is stuck", "uncertain_effect": "has an uncertain effect"}


class Told(Struct, array_like=True, frozen=True, gc=False):
    """The last word that a run's parent was sent."""

    opened_at: datetime
    at: datetime
    trouble: str = ""
    deadline: datetime = WHILE_HEALTHY


def news(
    run_id: str, evidence: Evidence, assessment: Assessment, told: Told | None
) -> tuple[Told, Wait] | None:
    """None if the parent knows it already. Until it is told otherwise, its child is healthy."""
    parent = evidence.parent
    assert parent
    if told is None or told.opened_at != parent.at:
        told = Told(parent.at, parent.at)
    trouble, deadline = "", WHILE_HEALTHY
    if evidence.status in ENDED:
        deadline = max(parent.at, evidence.status_at or parent.at) + WAKING_TIME
    elif assessment.verdict in NEEDS_PERSON:
        state = _STATES.get(assessment.verdict, "is uncertain")
        trouble = assessment.trouble or f"run {run_id} {state}: {assessment.reason}"
    if (trouble, deadline) == (told.trouble, told.deadline):
        return None
    told = Told(parent.at, told.at + _TICK, trouble, deadline)
    return told, Wait(
        v=1,
        workflow_id=parent.workflow_id,
        run_id=parent.run_id,
        at=told.at,
        wait_id=parent.wait_id,
        state="open",
        owner=CHILD_OWNER + run_id,
        deadline=deadline,
        resume_token=parent.wait_id,
        trouble=trouble,
    )


def tell_all(runs: dict[tuple[str, str], Evidence], now: datetime) -> None:
    """What the aggregator does through its topic, for runs that are all at hand."""
    told: dict[tuple[str, str], Told] = {}
    pending = dict.fromkeys(runs)
    while pending:
        ids, _ = pending.popitem()
        evidence = runs[ids]
        if not (evidence.parent and evidence.latest_at):
            continue
        if found := news(ids[1], evidence, verdict(evidence, now), told.get(ids)):
            told[ids], word = found
            if (parent := (word.workflow_id, word.run_id)) in runs:
                fold(runs[parent], [word])
                pending[parent] = None


def is_word(receipt: Receipt) -> bool:
    return type(receipt) is Wait and receipt.trouble is not None


def is_trouble(receipt: Receipt) -> bool:
    return type(receipt) is Wait and bool(receipt.trouble)
