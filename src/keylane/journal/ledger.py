"""What a retried, reopened or replanned run may take on trust from the calls that it inherits.

A saga that charges, fails and refunds leaves a verified charge that no longer holds. So an effect
is in question once the run has reused it, while a later write, which may have undone it, has not
been asked for again.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Raw

from keylane.journal import entries as e
from keylane.journal.record import Record, payload_argument
from keylane.journal.requests import Request
from keylane.journal.values import decode

_RETIRED = ("undone", "stale")
_REMARKS = ("reason", "note", "comment", "message", "description")  # arguments that name nothing
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def earlier_call(record: Record, request: Request) -> e.StepState | None:
    """The inherited call that this one repeats, and may take over: one with an effect, if any."""
    every = (call for call in record.inherited.values() if call.standing not in _RETIRED)
    failed = None
    for call in (call for call in every if request.repeats(call.asked)):
        if call.effect != "none":
            return call
        failed = failed or call
    return failed


def substitutes(record: Record, call: e.StepState | None) -> list[e.StepState]:
    """The writes that its run made in place of a failed call, as far as anyone can tell."""
    if not (call and call.caught and call.effect == "none"):
        return []
    seen = max([_time(call), *(step.confirmed_at or 0 for step in record.steps)])
    later = (each for each in _unasked(record) if _time(each) > seen)
    return [each for each in later if not (each.undoes or each.standing == "stale")]


def repeats_a_doubt(record: Record, request: Request) -> bool:
    """Whether this run has made the very call before, and does not know what came of it."""
    return any(request.repeats(call.asked) for call in record.unknown_calls(request.name))


def left_behind(record: Record) -> list[str]:
    """The tools whose effects the run made under an earlier plan, and has not come back to."""
    own = (call for call in _unasked(record) if call.origin == record.event.run_id)
    return sorted({call.asked.name for call in own})


def _unasked(record: Record) -> Iterator[e.StepState]:
    for call in record.inherited.values():
        if call.effect != "none" and call.standing != "undone" and call.asked.kind == "tool":
            yield call


def is_settled(call: e.StepState | None) -> bool:
    """Whether a step that takes it over just takes its result."""
    return bool(call and call.effect == "verified" and not call.standing)


def is_another_call(record: Record, request: Request) -> bool:
    """Whether the tool already has an inherited effect, and this call is not that one."""
    used = [
        call
        for call in record.writes()
        if call.effect != "none" and request.is_named(call.asked.name)
        if call.origin and _time(call) <= record.inherited_at
    ]
    if any(call.standing == "undone" and request.repeats(call.asked) for call in used):
        return False
    return any(call.standing != "undone" for call in used) and not earlier_call(record, request)


def in_question(
    record: Record, about_to: e.StepState | None = None
) -> list[tuple[e.StepState, list[e.StepState]]]:
    """Each reused effect that may have been undone, with the calls that may have done that."""
    unasked = [call for call in _unasked(record) if call is not about_to]
    last = max(map(_time, unasked), default=0)
    reused = (s for s in record.steps if s.origin and s.effect == "verified" and _known(s) < last)
    found = ((step, [each for each in unasked if _may_undo(each, step)]) for step in reused)
    return [(step, suspects) for step, suspects in found if suspects]


def _may_undo(later: e.StepState, call: e.StepState) -> bool:
    return _time(later) > _known(call) and call.asked.name in (later.undoes or [call.asked.name])


def _known(call: e.StepState) -> int:
    """The last time at which its effect is known to have stood."""
    return max(_time(call), call.confirmed_at or 0)


def _time(call: e.StepState) -> int:
    return call.attempted_at or call.asked.at


def undone(
    calls: Iterable[e.StepState], declared: Mapping[str, tuple[str, ...]], payload: bytes | Raw
) -> list[str]:
    """The verified calls that `undoes` pairs off, both of each pair. Unclear ones are left out.

    `declared` has today's declarations, which may be newer than the calls.
    """
    standing: list[e.StepState] = []
    paired: list[e.StepState] = []
    unclear: dict[tuple[int, ...], list[e.StepState]] = {}  # by the calls that they might undo
    for call in sorted((each for each in calls if each.standing != "undone"), key=_time):
        for name in declared.get(call.asked.name) or call.undoes:
            candidates = [each for each in standing if each.asked.name == name]
            found = _undone_by(call, candidates, payload)
            (rivals := unclear.setdefault(tuple(map(id, found)), [])).append(call)
            if len(rivals) == len(found):
                paired += [*found, *rivals]
                standing = [each for each in standing if not any(each is it for it in found)]
        standing.append(call)
    return list(dict.fromkeys(call.asked.operation_id or "" for call in paired))


def _undone_by(
    undo: e.StepState, calls: list[e.StepState], payload: bytes | Raw
) -> list[e.StepState]:
    """Those that it may refer to, narrowed to one if it names what only that one has."""
    values = [undo.request, *(value for call in calls for value in (call.request, call.result))]
    if any(value and value.artifact for value in values):  # too large to have at hand
        return []
    possible = [call for call in calls if _may_refer(undo, call, payload)]
    texts = set(_texts(_arguments(undo, payload)))
    own = [set(_texts([decode(call.result.json), _arguments(call, payload)])) for call in possible]
    shared = set.intersection(*own) if own else set()
    named = [call for call, its in zip(possible, own, strict=True) if (its - shared) & texts]
    return named if len(named) == 1 else possible


def _may_refer(undo: e.StepState, call: e.StepState, payload: bytes | Raw) -> bool:
    """Unless it was given a value that points elsewhere: another id, or a part of the amount."""
    given, asked = _arguments(undo, payload), _arguments(call, payload)
    if undo.asked.owner and call.asked.owner and undo.asked.owner != call.asked.owner:
        return False
    if any(given.get(name, value) != value for name, value in asked.items()):
        return False
    if not undo.request:  # the run's own payload points nowhere else
        return True
    texts = set(_texts([value for name, value in given.items() if name not in _REMARKS]))
    result = set(_texts(decode(call.result.json)))
    known = result | set(_texts(asked))
    if _numbers(known) and _numbers(texts) - known:
        return False
    names_result = (result - set(_texts(asked)) - _numbers(result)) & texts
    return bool(names_result) or not (known - _numbers(known) and texts - _numbers(texts) - known)


def _numbers(texts: set[str]) -> set[str]:
    return {text for text in texts if _NUMBER.fullmatch(text)}


def _arguments(call: e.StepState, payload: bytes | Raw) -> dict[str, Any]:
    return decode(call.request.json if call.request else payload_argument(payload)) or {}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif type(value) in (str, int, float):
        text = str(value)
        yield text.rstrip("0").rstrip(".") if "." in text and _NUMBER.fullmatch(text) else text
