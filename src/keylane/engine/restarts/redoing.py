"""When a stored result cannot stand for a write of a workflow that redoes events.

A call is known by its tool and arguments, which need not say what event it is for. So a write
that is made once for all the events may look the same although a newer one needs it again.
"""

from collections.abc import Iterable, Iterator

from keylane.journal import entries as e
from keylane.journal.record import Record, calls_in
from keylane.project.model import Agent
from keylane.project.tools import Tool


def is_made_again(record: Record, step: e.StepState, tool: Tool, agent: Agent) -> bool:
    """It is if that does no harm, and could overwrite no later write whose result is reused."""
    if not (tool.is_harmless_to_repeat and _is_reused(record, step)):
        return False
    later = (it for it in calls_in(record.inherited.values()) if it.made_at > step.made_at)
    return _are_harmless((it for it in later if it.asked.name != step.asked.name), agent)


def has_written_past(record: Record, agent: Agent) -> bool:
    """Whether it has made a write of its own without repeating all that it took over.

    That may have replaced one of those, which the next run would take to be in force.
    """
    if not record.inherited or all(call.origin for call in record.writes()):
        return False
    return not _are_harmless([*calls_in(record.writes()), *record.inherited.values()], agent)


def outdated(record: Record) -> Iterator[tuple[e.StepState, str]]:
    """For a run that is about to complete: each reused write that may fall short, and why.

    A tool that has been called since is taken to be called for each event.
    """
    calls = [step for step in record.steps if step.asked.kind == "tool" and not step.asked.call]
    latest = {step.asked.name: step for step in sorted(calls, key=lambda step: step.made_at)}
    for step in latest.values():
        if _is_reused(record, step) and not step.confirmed_at:
            before = [it for it in calls if it.finished and it.finished.at < step.asked.at]
            if change := next(_changes(record, step, before), None):
                yield (
                    step,
                    f"This call to {step.asked.name} was made before a restart, and not again, "
                    f"although {change}. Say whether it --stands for the newer events too, or "
                    "counts as --undone and is made again",
                )


def _changes(record: Record, reused: e.StepState, before: list[e.StepState]) -> Iterator[str]:
    """In what leads up to the call, since it was made."""
    [origin] = (run for run in record.interrupted if run.run_id == reused.origin)
    read = {
        (step.asked.name, step.asked.digest): step.finished.result
        for step in reversed(origin.steps)
        if step.safety == "read_only" and step.finished and step.finished.at < reused.made_at
    }
    for step in before:
        if step.effect != "none" and step.made_at > reused.made_at:
            yield f"{step.asked.name} has written since"
        then = read.pop((step.asked.name, step.asked.digest), None)
        if then and step.finished and _content(then) != _content(step.finished.result):
            yield f"{step.asked.name} now gives another result"


def _content(value: e.Stored) -> bytes | str:
    """Each run has artifacts of its own."""
    artifact = value.artifact or value.file
    return artifact.sha256 if artifact else bytes(value.json)


def _is_reused(record: Record, step: e.StepState) -> bool:
    if step.effect != "verified" or step.attempts > step.inherited_attempts:
        return False
    return any(run.redone and run.run_id == step.origin for run in record.interrupted)


def _are_harmless(calls: Iterable[e.StepState], agent: Agent) -> bool:
    tools = (tool for each in agent.with_members() for tool in each.callable_tools)
    names = {tool.name for tool in tools if tool.is_harmless_to_repeat}
    return all(call.asked.kind == "tool" and call.asked.name in names for call in calls)
