"""Whether an interrupted run makes way. The record decides, so any worker finds the same."""

from typing import Literal

from keylane.engine.restarts import redoing
from keylane.journal import entries as e
from keylane.journal.record import Record
from keylane.project.model import Agent

# later: once its writes are settled, and it starts nothing else meanwhile. never: it ends as usual.
Answer = Literal["now", "later", "never"]


def answer(record: Record, interrupt: e.Interruption, agent: Agent | None) -> Answer:
    """A run that has not started needs no `agent`."""
    if _is_with_an_operator(record) or _waited_for_a_person(record, interrupt.at):
        return "never"
    if _would_lose_an_answer(record):
        return "never"
    if record.timed_out or any(step.effect == "unknown" and step.finished for step in record.steps):
        return "never"
    if agent and (_is_answering(record, agent) or _is_undoing(record)):
        return "never"
    if agent and redoing.has_written_past(record, agent):
        return "never"
    return "later" if any(map(is_unsettled, record.steps)) else "now"


def requested(request: str) -> e.Interruption | None:
    """As `store/functions/restarts.sql` writes it. With no run's id and time, it was withdrawn."""
    _, *terms = request.split()
    return e.Interruption(terms[0], int(terms[1])) if terms else None


def is_unsettled(step: e.StepState) -> bool:
    return step.effect in ("attempted", "unknown")


def _is_with_an_operator(record: Record) -> bool:
    """A retry and a replan have a ledger with doubts of its own, and a restore may lack calls.

    Nobody gives a decision twice, so the run that one has started goes on too.
    """
    quarantined = record.quarantine is not None or record.choice
    has_ledger = record.event.retry_of or record.inherited_at or record.restores
    return bool(record.cancel or quarantined or has_ledger or record.event.decided)


def _waited_for_a_person(record: Record, at: int) -> bool:
    """That lasts until the run has acted on a yes, so that no decision is thrown away."""
    for wait in record.waits.values():
        if wait.opened.kind not in ("approval", "signal"):
            continue
        outcome = record.steps[wait.opened.step].finished
        if not outcome or outcome.at > at:
            return True
        calls = (it for it in record.steps if it.asked.kind in ("tool", e.EMIT, *e.CHILDREN))
        acted = any(step.attempts and outcome.at < step.made_at <= at for step in calls)
        if not (outcome.failure or acted):
            return True
    return False


def _would_lose_an_answer(record: Record) -> bool:
    """Nobody sends a signal twice, and a run that redoes these events would ask the same again."""
    for wait in record.waits.values():
        opened, outcome = wait.opened, wait.decision and wait.decision.outcome
        own = opened.kind == "approval" and not record.steps[opened.step].asked.name
        if outcome == "signalled" or opened.question:
            return True
        if own and record.collects and outcome in e.ACCEPTED:
            return True
    return record.signalled


def _is_answering(record: Record, agent: Agent) -> bool:
    """It has begun to hand over its answer, in a way that the next run could only repeat.

    A tool agent's one write takes all its events together.
    """
    whole = {each.tool.name for each in agent.with_members() if each.tool and record.collects}
    return any(
        (step.asked.kind, step.asked.name) in (("session", "save"), ("after", record.event.agent))
        or (step.asked.name in whole and step.effect == "verified")
        for step in record.steps
    )


def _is_undoing(record: Record) -> bool:
    """A workflow's write after a failure may take back a result that the next run would reuse."""
    failed_at = next((each.at for each in record.outcomes if each.failure), None)
    return any(
        step.undoes or (failed_at and step.asked.at > failed_at)
        for step in record.steps
        if step.effect != "none" and step.asked.kind == "tool" and not step.asked.call
    )
