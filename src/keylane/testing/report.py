"""The result of a crash test, and how it reads."""

from dataclasses import dataclass, field

from keylane.printable import printable
from keylane.testing.points import Point


@dataclass
class Crash:
    point: Point
    recovery: str  # what it took to go on, if anything
    problems: list[str]


@dataclass
class CrashReport:
    agent: str
    outcome: str  # of the run that did not crash
    observed: bool
    problems: list[str] = field(default_factory=list)  # those found without a crash
    not_compared: list[str] = field(default_factory=list)
    crashes: list[Crash] = field(default_factory=list)

    @property
    def failures(self) -> list[Crash]:
        return [crash for crash in self.crashes if crash.problems]

    @property
    def passed(self) -> bool:
        return not self.problems and not self.failures

    def __str__(self) -> str:
        harm = f"{len(self.failures)} did harm" if self.failures else "none did harm"
        lines = [f"{self.agent}: {len(self.crashes)} crashes, {harm}."]
        lines += [f"Without a crash the run {self.outcome}.", *self.problems, "", *self._table()]
        for number, crash in enumerate(self._distinct_failures(), 1):
            lines += ["", f"[{number}] {crash.point.step}, {_moment(crash.point)}:"]
            lines += [f"    {problem}" for problem in crash.problems]
        if self.not_compared:
            varying = ", ".join(self.not_compared)
            lines += ["", f"Not compared, since they vary without a crash too: {varying}."]
        if not self.observed:
            lines += ["", "Declarations were trusted. Give observe= and reset= to test them."]
        return "\n".join(map(printable, lines))

    def _distinct_failures(self) -> list[Crash]:
        """One commit can hold several points, and crashes at those do the same harm."""
        first: dict[tuple[str, ...], Crash] = {}
        for crash in self.failures:
            first.setdefault(tuple(crash.problems), crash)
        return list(first.values())

    def _table(self) -> list[str]:
        rows = [("step", "crash", "recovery", "result")]
        harms = [crash.problems for crash in self._distinct_failures()]
        for crash in self.crashes:
            result = f"FAILED [{harms.index(crash.problems) + 1}]" if crash.problems else "ok"
            rows.append((crash.point.step, _moment(crash.point), crash.recovery, result))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _moment(point: Point) -> str:
    return point.moment if point.time == 1 else f"{point.moment} (#{point.time})"
