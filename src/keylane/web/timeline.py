"""A run's steps as bars on one time axis. Places and widths are percentages of it."""

from typing import Literal, NamedTuple

from keylane.clock import SECOND
from keylane.journal import entries as e
from keylane.journal.record import Record

MAX_TICKS = 5
MAX_BARS = 40  # of one step: its latest
_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200)
_TICKS = [m * 10**p for p in range(3, 6) for m in (1, 2, 5)] + [s * SECOND for s in _SECONDS]
_TICKS += [m * 10**p * 86400 * SECOND for p in range(5) for m in (1, 2, 5)]
_UNITS = ((86400 * SECOND, "d"), (3600 * SECOND, "h"), (60 * SECOND, "min"), (SECOND, "s"))

Kind = Literal["whole", "work", "fault", "wait"]


class Bar(NamedTuple):
    kind: Kind
    name: str
    seconds: float
    left: float
    width: float


class Timeline(NamedTuple):
    ticks: list[tuple[float, str]]
    bars: dict[int, list[Bar]]  # by step


class _Period(NamedTuple):
    kind: Kind
    name: str
    start: int
    end: int | None = None


def timeline(record: Record, rows: list[e.Row], now: int, most: int) -> Timeline:
    """Of the latest `most` steps."""
    if not (steps := record.steps[-most:]):
        return Timeline([], {})
    last = record.ended.at if record.ended else max(now, record.last_at)
    # A migration may have put a step's outcome before its start.
    ends = [max(step.finished.at if step.finished else last, step.asked.at) for step in steps]
    first = min(step.asked.at for step in steps)
    length = max(max(ends) - first, 1)
    periods, bars = _periods(rows), {}
    for step, end in zip(steps, ends, strict=True):
        own = periods.get(step.asked.at, [])[-MAX_BARS:]
        kind: Kind = "whole" if own else "fault" if _failed(step) else "work"
        bars[step.asked.step] = [
            _bar(each, end, first, length)
            for each in (_Period(kind, "the step", step.asked.at), *own, *_after(step, own, end))
        ]
    tick = next(each for each in _TICKS if length < each * MAX_TICKS)
    ticks = [(round(100 * at / length, 2), _label(at, tick)) for at in range(0, length, tick)]
    return Timeline(ticks, bars)


def _failed(step: e.StepState) -> bool:
    return bool(step.finished and step.finished.error)


def _after(step: e.StepState, own: list[_Period], end: int) -> list[_Period]:
    """A request to a model stores no attempt. It is made when its wait is over."""
    waited = own and own[-1].name in ("backoff", "rate_limit")
    if waited and not step.attempts and (start := own[-1].end):
        return [_Period("fault" if _failed(step) else "work", "the request", min(start, end))]
    return []


def _bar(period: _Period, step_end: int, first: int, length: int) -> Bar:
    start = min(max(period.start, first), step_end)
    lasted = max(min(period.end or step_end, step_end) - start, 0)
    left, width = (round(100 * each / length, 2) for each in (start - first, lasted))
    return Bar(period.kind, period.name, lasted / SECOND, left, width)


def _label(at: int, tick: int) -> str:
    size, unit = next((each for each in _UNITS if tick >= each[0]), (1000, "ms"))
    return f"{at // size:,} {unit}" if at else "0"


def _periods(rows: list[e.Row]) -> dict[int, list[_Period]]:
    """Each step's attempts and waits, by when it was asked for: a migration changes its number."""
    found: dict[int, list[_Period]] = {}
    numbered: dict[int, list[_Period]] = {}
    going_on: dict[str | int, tuple[list[_Period], int]] = {}  # by a wait's token, or by step

    def begin(name: str | int, step: int, period: _Period) -> None:
        own = numbered.setdefault(step, [])
        going_on[name] = own, len(own)
        own.append(period)

    def end(name: str | int, at: int, fault: bool = False) -> None:
        if name in going_on:
            own, place = going_on.pop(name)
            own[place] = own[place]._replace(end=at, kind="fault" if fault else own[place].kind)

    for entry in (it for row in rows if isinstance(row, e.Checkpoint) for it in row.entries):
        match entry:
            case e.Asked():
                numbered[entry.step] = found[entry.at] = []
            case e.Rewritten():
                numbered = {s.asked.step: found.setdefault(s.asked.at, []) for s in entry.steps}
            case e.Advanced(phase="attempted"):
                end(entry.step, entry.at, fault=True)
                begin(entry.step, entry.step, _Period("work", "an attempt", entry.at))
            case e.Advanced():
                end(entry.step, entry.at, fault=entry.phase not in ("returned", "verified"))
            case e.Opened():
                begin(entry.token, entry.step, _Period("wait", entry.shown_kind, entry.at))
            case e.Closed():
                end(entry.token, entry.at)
    return found
