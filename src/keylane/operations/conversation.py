"""A run's steps, read as a conversation. No artifact is loaded."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.journal.conversation import deferrals
from keylane.journal.conversation.replies import FailedAttempt, ModelAnswer
from keylane.journal.guardrails import Finding
from keylane.journal.record import Record
from keylane.journal.redactions import KIND as GUARDRAIL
from keylane.journal.values import decode, masked, shown
from keylane.messages.audit import ConversationLine as Line
from keylane.messages.conversations import Message, ToolUse

T = TypeVar("T")

_JUDGE = f"{GUARDRAIL} "  # how the name of its request begins


def conversation_of(record: Record, secrets: Collection[str]) -> list[Line]:
    rounds: list[tuple[e.StepState, list[e.StepState]]] = []  # each with the steps that follow it
    for step in record.steps:
        if step.asked.kind in ("model", deferrals.APPROVED, "summary", GUARDRAIL):
            rounds.append((step, []))
        elif rounds:
            rounds[-1][1].append(step)
    lines: list[Line] = []
    for first, rest in rounds:
        going_on = first is rounds[-1][0] and not record.ended
        lines += _lines(first, rest, going_on)
    return [_as_shown(line, bool(record.ended), secrets) for line in lines]


def _as_shown(line: Line, ended: bool, secrets: Collection[str]) -> Line:
    return structs.replace(
        line,
        status="abandoned" if ended and line.status in ("open", "waiting") else line.status,
        content=masked(line.content, secrets),
        arguments=masked(line.arguments, secrets),
        error=masked(line.error, secrets),
        files=masked(line.files, secrets),
    )


def _lines(step: e.StepState, rest: list[e.StepState], going_on: bool) -> Iterator[Line]:
    kind, name = step.asked.kind, step.asked.name
    if kind == GUARDRAIL:
        yield _finding(step)
    elif kind == "summary":
        yield _summary(step)
    elif name.startswith(_JUDGE):
        yield from _exchange(
            step, _line(step, "judge", _rule(name.removeprefix(_JUDGE))), [], False
        )
    else:
        yield from _exchange(step, _line(step, "assistant", name or None), rest, going_on)


def _rule(name: str) -> str:
    """A guardrail's step is named after its agent, its direction and its rule."""
    return name.partition(" ")[2]


def _line(step: e.StepState, role: Any, name: str | None) -> Line:
    at = to_datetime((step.finished or step.asked).at)
    if not (outcome := step.finished):
        return Line(step=step.asked.step, role=role, name=name, status="open", at=at)
    artifact = outcome.result.artifact or outcome.result.file
    return Line(
        step=step.asked.step,
        role=role,
        name=name,
        status=outcome.failure or "completed",
        content=None if artifact else shown(outcome.result),
        error=outcome.error,
        artifact=artifact.sha256 if artifact else None,
        usage=outcome.usage,
        at=at,
    )


def _read(line: Line, kind: type[T]) -> T | None:
    """A migration may have stored anything."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(line.content, kind)
    return None


def _finding(step: e.StepState) -> Line:
    line = _line(step, "guardrail", _rule(step.asked.name))
    if not (found := _read(line, Finding)):
        return line
    said = "\n".join(filter(None, (found.reason, found.message and f"response: {found.message}")))
    return structs.replace(line, status=found.outcome, content=said or None)


def _summary(step: e.StepState) -> Line:
    line = _line(step, "summary", None)
    if not isinstance(state := line.content, dict):
        return line
    if text := state.get("summary"):
        return structs.replace(line, content=text)
    error = state.get("error") or "This part was too long, so it is halved."
    return structs.replace(line, status="failed", content=None, error=error)


def _exchange(
    step: e.StepState, line: Line, rest: list[e.StepState], going_on: bool
) -> Iterator[Line]:
    """A request, with the question before it if it is the first, and the calls that it led to."""
    answer, failure = _read(line, ModelAnswer), _read(line, FailedAttempt)
    question, reply = None, None
    if answer:
        question, reply = answer.question, answer.message
        usage = line.usage and structs.replace(line.usage, model=answer.model)  # 0.1.0 had none
        line = structs.replace(line, content=reply.text or None, usage=usage)
        if line.role == "judge" and isinstance(answer.output, dict):  # its guardrail's line follows
            line = structs.replace(line, content=answer.output.get("reason"))
    elif failure:
        question, reply = failure.question, failure.reply or next(iter(failure.correction), None)
        text, going_on = reply and reply.text, False
        line = structs.replace(line, status="failed", content=text or None, error=failure.error)
    if question:
        yield _question(step.asked, question)
    yield line
    calls, refusals = reply.calls if reply else (), answer.refusals if answer else {}
    served = _by_call(rest, [call for call in calls if answer and call.id not in refusals])
    for call in calls:
        asked = Line(
            step=line.step,
            role="tool",
            name=call.name,
            status="open" if going_on and call.id not in refusals else "not_made",
            arguments=_arguments(call),
            error=refusals.get(call.id),
            at=line.at,
        )
        yield _answered(asked, served.pop(call.id, {}))
    for steps in served.values():  # the reply that asked for them is an artifact
        first = steps.get("tool") or next(iter(steps.values()))
        asked = Line(
            step=line.step, role="tool", name=first.asked.name, status="not_made", at=line.at
        )
        yield _answered(asked, steps)


def _question(asked: e.Asked, message: Message) -> Line:
    files = [each.name or each.mime_type for each in message.files]
    return Line(
        step=asked.step,
        role="user",
        status="completed",
        content=message.text,
        files=files,
        at=to_datetime(asked.at),
    )


def _arguments(call: ToolUse) -> Any:
    try:
        return decode(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments


def _by_call(steps: list[e.StepState], calls: list[ToolUse]) -> dict[str, dict[str, e.StepState]]:
    """The steps that answer each call, by their kind."""
    served: dict[str, dict[str, e.StepState]] = {}
    for step in steps:
        if step.asked.call:
            served.setdefault(step.asked.call, {})[step.asked.kind] = step
    if served:
        return served
    # 0.1.0 did not store which call a step answers. A hook may have changed its arguments.
    left = [step for step in steps if step.asked.kind == "tool"]
    for exactly in (True, False):
        for call in (each for each in calls if each.id not in served):
            if match := next((each for each in left if _fits(each, call, exactly)), None):
                served[call.id] = {"tool": match}
                left.remove(match)
    return served


def _fits(step: e.StepState, call: ToolUse, exactly: bool) -> bool:
    if step.asked.name.rpartition(".")[2] != call.name:
        return False
    return not exactly or shown(step.request or e.NOTHING) == _arguments(call)


def _answered(asked: Line, steps: dict[str, e.StepState]) -> Line:
    """The call with the arguments that the tool got, and its result as the hooks left it."""
    line, made = asked, steps.get("tool")
    if deferral := deferrals.outcome_of(steps.get(deferrals.DEFERRAL)):
        return structs.replace(line, status="deferred", content=deferrals.TOLD[deferral.standing])
    if made:
        arguments = shown(made.request) if made.request else asked.arguments
        line = structs.replace(_line(made, "tool", made.asked.name), arguments=arguments)
        if made.effect == "unknown":
            return structs.replace(line, status="unknown", error=line.error or made.error)
    for kind in ("before_tool", "resolution", "approval", "after_tool"):
        if not (step := steps.get(kind)):
            continue
        name = line.name if kind.endswith("_tool") else step.asked.name  # a hook has its agent's
        other = structs.replace(_line(step, "tool", name), arguments=line.arguments)
        if other.status == "open":
            line = (
                line if made or kind.endswith("_tool") else structs.replace(other, status="waiting")
            )
        elif kind == "resolution" and isinstance(other.content, list) and other.content:
            line = structs.replace(other, content=other.content[0])
        elif kind == "after_tool" and (other.content is not None or other.artifact):
            line = structs.replace(line, content=other.content, artifact=other.artifact)
        elif other.status != "completed" and not made:
            line = other
    return line
