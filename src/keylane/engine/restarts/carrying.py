"""What goes from an interrupted run into the journal of the run that takes its place."""

from msgspec import structs

from keylane.journal import entries as e
from keylane.journal.collected import collects
from keylane.journal.record import Record
from keylane.messages.dispatch import Admit


def carried(old: Record, new: Admit) -> e.Carried | None:
    """Under `collect`, its events and steps. Otherwise only what a model has had done."""
    if old.event.tenant != new.event.tenant:
        return None
    steps = [step for step in old.steps if not step.origin]
    own = e.Interrupted(old.event.run_id, old.own_events, steps if _made_calls(steps) else [], True)
    runs = [
        structs.replace(run, redone=run.redone and collects(new)) for run in (*old.interrupted, own)
    ]
    kept = [run for run in runs if run.redone or any(step.asked.call for step in run.steps)]
    return e.Carried(1, kept) if kept else None


def _made_calls(steps: list[e.StepState]) -> bool:
    kinds = "tool", e.EMIT, *e.CHILDREN
    return any(step.asked.kind in kinds and step.attempts for step in steps)


def rows_for(old: Record | None, old_id: str, new: Admit, at: int) -> list[e.Row]:
    """`old` is None if that run was erased."""
    taken = old and carried(old, new)
    return [e.Note(1, at, "restarts", {"run_id": old_id}), *([taken] if taken else [])]
