"""Which of a ledger's effects a call that declares `undoes` has taken back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from msgspec import Raw

from keylane.journal import entries as e
from keylane.journal.record import payload_argument
from keylane.journal.values import decode

_REMARKS = ("reason", "note", "comment", "message", "description")  # arguments that name nothing
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def undone(
    calls: Iterable[e.StepState], declared: Mapping[str, tuple[str, ...]], payload: bytes | Raw
) -> list[str]:
    """The verified calls that `undoes` pairs off, both of each pair. Unclear ones are left out.

    An unknown call undoes nothing, but may be the one that was undone. `declared` has today's
    declarations, which may be newer than the calls.
    """
    standing: list[e.StepState] = []
    paired: list[e.StepState] = []
    unclear: dict[tuple[int, ...], list[e.StepState]] = {}  # by the calls that they might undo
    unpaired = (each for each in calls if each.standing != "undone")
    for call in sorted(unpaired, key=attrgetter("made_at")):
        undoes = declared.get(call.asked.name) or call.undoes
        for name in undoes if call.effect == "verified" else ():
            candidates = [each for each in standing if each.asked.name == name]
            found = _undone_by(call, candidates, payload)
            (rivals := unclear.setdefault(tuple(map(id, found)), [])).append(call)
            if len(rivals) == len(found) and all(each.effect == "verified" for each in found):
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
    """Unless it was given a value that points elsewhere: another id, a part, or an option."""
    given, asked = _arguments(undo, payload), _arguments(call, payload)
    if undo.asked.owner and call.asked.owner and undo.asked.owner != call.asked.owner:
        return False
    if any(given.get(name, value) != value for name, value in asked.items()):
        return False
    if not undo.request:  # the run's own payload points nowhere else
        return True
    if any(type(value) is bool for name, value in given.items() if name not in asked):
        return False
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
