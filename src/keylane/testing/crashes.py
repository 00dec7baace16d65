"""Crashes a run at each point that it passes, and compares what comes of it."""

import copy
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import Raw

from keylane.clock import SECOND
from keylane.errors import PermanentError, TransientError
from keylane.journal import entries as e
from keylane.lanes.headers import GivenHeaders
from keylane.messages.dispatch import Append
from keylane.project.tools import Happened, NotHappened
from keylane.testing import likeness, purity
from keylane.testing.environment import Environment
from keylane.testing.host import Trial
from keylane.testing.points import Point, label, within
from keylane.testing.report import Crash, CrashReport
from keylane.testing.sandbox_run import MAX_EXECUTIONS, SandboxRun
from keylane.testing.script import Report, Resolution, Script

# Every run but the first starts so much later that every part of a timestamp differs.
CLOCK_JUMP = (400 * 86400 + 3661) * SECOND

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxlist = _short.maxdict = 20


class Story(NamedTuple):
    """What an operator does to each run."""

    cancel: bool = False
    retry: bool | Callable[[], object] = False
    stands: Callable[[Report], bool] | None = None


class Observation(NamedTuple):
    run: SandboxRun  # the retry, if there was one
    first: SandboxRun
    outcome: Report
    destination: Any

    @property
    def emitted(self) -> list[Report]:
        return [record for run in self.family for record in run.emitted]

    @property
    def family(self) -> list[SandboxRun]:
        own = dict.fromkeys((self.first, self.run))
        return [each for run in own for each in (run, *run.descendants)]


class CrashTest:
    def __init__(
        self,
        environment: Environment,
        agent: str,
        events: Sequence[Any],
        script: Script,
        story: Story,
        observe: Callable[[], Any] | None,
        reset: Callable[[], object] | None,
        key: Any = None,
        headers: GivenHeaders | None = None,
    ) -> None:
        self._environment = environment
        self._agent = agent
        # Once, so that its `_kafka` never varies.
        self._payloads = [environment.payload_of(each, key, headers) for each in events]
        if events[1:] and not environment.agents[environment.new_event(agent).agent].spec.collects:
            raise TypeError(f"earlier needs `on_conflict: collect`, which {agent} does not have")
        self._script = script
        self._story = story
        self._observed = observe is not None
        self._observe: Callable[[], Any] = lambda: copy.deepcopy(observe()) if observe else None
        self._reset = reset or (lambda: None)

    def perform(self) -> CrashReport:
        problems: list[str] = []
        self._reset()
        untouched = self._observe()
        with purity.watching(self._environment.project.directory, problems):
            self._baseline = first = self.attempt((), later=0)
        self._reset()
        if (left := self._observe()) != untouched:
            problems.append(f"reset() left {_short.repr(left)}, not {_short.repr(untouched)}")
        second = self.attempt(())
        self._outcome = likeness.common(first.outcome, second.outcome, ordered=True)
        self._destination = likeness.common(first.destination, second.destination, ordered=False)
        self._emitted = likeness.common(first.emitted, second.emitted, ordered=False)
        problems += self._baseline_problems(first)
        report = CrashReport(self._agent, _ending(first.run), self._observed, problems)
        world = {"destination": self._destination, "emitted": self._emitted}
        for name, pattern in (self._outcome | world).items():
            report.not_compared += likeness.varying(pattern, name)
        report.crashes = [self._crash(point) for point in first.run.trial.points.passed]
        return report

    def _baseline_problems(self, seen: Observation) -> Iterator[str]:
        """Why comparing with this run would prove little."""
        run, story = seen.run, self._story
        if run.record.open_questions():
            yield "The retry asks which effects stand. Declare `undoes`, or give stands=."
        elif run.status not in ("completed", "failed", "cancelled"):
            yield "The run must end for a crash test to mean anything."
        if story.cancel and not seen.first.record.cancel:
            yield "The run never waits, so it was not cancelled."
        if story.retry and run is seen.first:
            yield "The run neither fails nor fails its check, so it was not retried."
        if self._outcome["status"] is likeness.VARIES or self._destination is likeness.VARIES:
            yield "Two runs without a crash have nothing in common to compare a crashed one with."

    def attempt(self, crashes: Collection[Point], later: int = CLOCK_JUMP) -> Observation:
        self._reset()
        trial = Trial(crashes)
        script = replace(self._script, effects=lambda effect: self._resolve(trial, effect))
        environment = copy.copy(self._environment)
        environment.memory = environment.memory.fork(later)
        environment.memory.family.most_delays = 1
        event = environment.new_event(self._agent)
        run = first = SandboxRun(environment, event, self._payloads[0], script, trial)
        for payload in self._payloads[1:]:
            added = environment.new_event(self._agent)
            row = Append(run_id=run.id, event=added, payload=Raw(payload), at=added.at)
            environment.memory.add(row)
        run.advance()
        if self._story.cancel and run.status == "waiting":
            run.cancel()
        _let_expire(run)
        missed = run.status == "failed" or (run.status, run.delivered) == ("completed", False)
        if (retry := self._story.retry) and missed:
            if callable(retry):
                retry()
            _let_expire(run := first.retry())
        outcome = {
            "status": run.status,
            "output": run.output,
            "error": run.error,
            "deliverable check": run.delivered,
        }
        children = (each for own in dict.fromkeys((first, run)) for each in own.descendants)
        outcome["children"] = sorted(f"{it.record.event.agent} {it.status}" for it in children)
        if (signals := environment.memory.signals).rows:
            outcome["untaken signals"] = [it.shown for it in signals.rows.values() if not it.taken]
        if linked := _linked(first, run):
            outcome["linked runs"] = [(each.status, each.output, each.error) for each in linked]
        if environment.agents[event.agent].spec.state:
            outcome["state"] = environment.memory.states.value(run.record.event.lane)
        return Observation(run, first, outcome, self._observe())

    def _resolve(self, trial: Trial, effect: Report) -> Resolution:
        if "question" not in effect:
            return _resolve_truthfully(trial, effect)
        if stands := self._story.stands:
            return Happened() if stands(effect) else NotHappened()
        return None

    def _crash(self, point: Point) -> Crash:
        seen = self.attempt([point])
        unknown = any(call.effect == "unknown" for call in _writes(seen.run))
        if unknown and seen.run.status == "waiting":
            return Crash(point, "waits for an operator", [*self._repeats(seen.run)])
        if unknown and seen.run.status == "cancelled":
            return Crash(point, "left to an operator", [*self._repeats(seen.run)])
        runs = *seen.family, *_linked(seen.first, seen.run)
        hit = next((run for run in runs if run.record.lost_at), seen.run)
        recovery = _recovery(hit, point) if hit.trial.crashed else "(not reached)"
        return Crash(point, recovery, [*self._harm(seen)])

    def _repeats(self, run: SandboxRun) -> Iterator[str]:
        for tool, extra in (_effects(run) - _effects(self._baseline.run)).items():
            yield f"repeated effect: {tool} took effect {extra} more time{'s' * (extra > 1)}"

    def _harm(self, seen: Observation) -> Iterator[str]:
        run, baseline = seen.run, self._baseline.run
        if reasons := [reason for each in seen.family for reason in each.quarantine]:
            yield f"the workflow cannot be replayed: {'; '.join(reasons)}"
            return
        for name, pattern in self._outcome.items():
            if not likeness.fits(pattern, seen.outcome.get(name), ordered=True):
                yield _contrast(f"changed {name}", seen.outcome.get(name), pattern)
        yield from self._repeats(run)
        if not likeness.fits(self._emitted, seen.emitted, ordered=False):
            yield _contrast("changed emitted records", seen.emitted, self._emitted)
        if not likeness.fits(self._destination, seen.destination, ordered=False):
            yield _contrast("changed destination", seen.destination, self._destination)
            for call in _repeated(run, baseline):
                yield f"{call.asked.name} is declared {call.safety}, so it was called again"


def _linked(*runs: SandboxRun) -> list[SandboxRun]:
    """Those that the decisions of their approvals have started, and so on."""
    direct = [each for run in dict.fromkeys(runs) for each in run.linked]
    return direct and [*direct, *_linked(*direct)]


def _let_expire(run: SandboxRun) -> None:
    """What the script does not answer."""
    for _ in range(MAX_EXECUTIONS):
        if not run.next_due or not (run.status == "waiting" or run.children):
            break
        run.wait()


def _resolve_truthfully(trial: Trial, effect: Report) -> Resolution:
    """As an operator would who can see the destination. None for a write that raised."""
    call = trial.calls.get(effect["resume_token"])
    if call and call.done and call.error is None:
        return Happened(call.value)
    if not call or isinstance(call.error, TransientError | PermanentError):
        return NotHappened()
    return NotHappened() if trial.crashed and not isinstance(call.error, Exception) else None


def _returns(run: SandboxRun) -> Counter[str]:
    """How often each operation's tool was called and returned."""
    calls = run.trial.calls.items()
    return Counter(token.partition(".")[0] for token, call in calls if call.error is None)


def _writes(run: SandboxRun) -> list[e.StepState]:
    """With those of its descendants. A call that one has inherited from another comes once."""
    runs = run, *run.descendants, *_linked(run)
    calls = (call for each in runs for call in each.record.writes())
    return [*{call.asked.operation_id: call for call in calls}.values()]


def _effects(run: SandboxRun) -> Counter[str]:
    returns, effects = _returns(run), Counter[str]()
    for call in _writes(run):
        count = returns[call.asked.operation_id or ""]
        effects[call.asked.name] += min(count, 1) if call.safety == "idempotent" else count
    return effects


def _repeated(run: SandboxRun, baseline: SandboxRun) -> list[e.StepState]:
    def calls(of: SandboxRun) -> list[e.StepState]:
        returns = _returns(of)
        steps = (step for each in (of, *of.descendants, *_linked(of)) for step in each.record.steps)
        return [step for step in steps if returns[step.asked.operation_id or ""] > 1]

    anyway = {call.asked.name for call in calls(baseline)}
    return [call for call in calls(run) if call.asked.name not in anyway]


def _recovery(run: SandboxRun, point: Point) -> str:
    """A step's checkpoint shares a commit with the next attempt, so another step may be cut off."""
    moves, names, cut_off, step, record = [], {}, None, "", run.record
    for line in run.show()["history"]:
        detail = line["detail"]
        if line["event"] == "asked":
            names[detail["step"]] = within(record, label(detail["kind"], detail["name"]))
        elif line["event"] == "advanced":
            moves.append(detail)
            if cut_off is None and detail["phase"] == "cut_off":
                cut_off, step = detail["step"], names.get(detail["step"], "")
    if cut_off is None:
        return "resumed"
    evidence = {move.get("evidence") for move in moves if move["step"] == cut_off}
    how = "reconciled" if "reconciled" in evidence else "called again"
    how = "needed an operator" if "operator" in evidence else how
    return how if step == point.step else f"{step} {how}"


def _ending(run: SandboxRun) -> str:
    if run.quarantine:
        return f"is quarantined: {'; '.join(run.quarantine)}"
    cancelled = f"is cancelled, and {run.error}" if run.error else "is cancelled"
    endings = {"completed": "completes", "failed": f"fails: {run.error}", "cancelled": cancelled}
    return endings.get(run.status, "waits")


def _contrast(what: str, found: Any, expected: Any) -> str:
    return f"{what}: {_short.repr(found)}, instead of {_short.repr(expected)}"
