"""The words of a verdict's reason. None holds an age, which would change with every moment."""

from collections.abc import Sequence
from datetime import datetime

from keylane import clock
from keylane.health.evidence import CLOSED, CheckMark, EffectMark, Evidence, WaitMark
from keylane.health.marks import Marks

UNCHECKED = "the run completed, and no deterministic check has confirmed it"

Named = Sequence[tuple[str | None, int]]


def unknown(effects: Marks[EffectMark], names: Sequence[str | None]) -> str:
    return f"it is unknown whether {_effects(effects, names)} happened"


def attempted(effects: Marks[EffectMark], names: Sequence[str | None], circumstance: str) -> str:
    return f"{circumstance}, with {_effects(effects, names)} attempted and not verified"


def _effects(effects: Marks[EffectMark], names: Sequence[str | None]) -> str:
    described = [name and f"{name} ({effects.detailed[name].target})" for name in names]
    return _some("effect", described)


def failed_checks(failed: Named) -> str:
    return f"the run completed, but {_some('check', [name for name, _ in failed])} failed"


def missing_checks(names: Sequence[str], fate: str) -> str:
    return f"the run completed, but the result of promised {_some('check', names)} {fate}"


def doubted(judgements: Marks[CheckMark], doubts: Named) -> str:
    def described(name: str) -> str:
        confidence = judgements.detailed[name].confidence
        return f"{name} (confidence {confidence:g})" if confidence >= 0 else name

    checks = _some("check", [name and described(name) for name, _ in doubts])
    return f"the run completed, but in a model's judgement {checks} failed"


def waiting(waits: Marks[WaitMark], until: datetime) -> str:
    concern = -clock.from_datetime(until)
    for name, wait in sorted(waits.detailed.items()):
        if wait.concern == concern:
            return f"wait {name} is with {wait.owner} until {_time(until)}"
    return f"a wait is open until {_time(until)}"


def stuck(evidence: Evidence, *, late: bool, silent: bool) -> str:
    # No wait is valid, so one that is not closed is incomplete or overdue.
    for name, wait in sorted(evidence.waits.detailed.items()) if evidence.waits else ():
        if wait.concern != CLOSED:
            return _invalid_wait(name, wait)
    if late and evidence.deadline:
        return f"the run is past its deadline of {_time(evidence.deadline[1])}"
    if silent:
        return "the run is silent"
    return "the run is alive, but has made no new progress"


def _invalid_wait(name: str, wait: WaitMark) -> str:
    parts = {"owner": wait.owner, "deadline": wait.deadline, "resume token": wait.resume_token}
    if absent := [f"no {part}" for part, value in parts.items() if not value]:
        return f"wait {name} has {' and '.join(absent)}"
    return f"wait {name} with {wait.owner} was due at {_time(clock.to_datetime(wait.deadline))}"


def _some(noun: str, names: Sequence[str | None]) -> str:
    first = min(filter(None, names), default=None)
    if first is None:
        return f"{len(names)} earlier {noun}s" if len(names) > 1 else f"an earlier {noun}"
    return f"{noun} {first} and {len(names) - 1} more" if len(names) > 1 else f"{noun} {first}"


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"
