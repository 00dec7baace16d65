"""The moments at which a run can crash. Each is just before or just after one of its commits."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from keylane.journal import entries as e
from keylane.journal.record import Record

BEFORE_ATTEMPT = "before the attempt is stored"
AFTER_ATTEMPT = "after the attempt is stored"
AFTER_CALL = "after the call, before its result is stored"
DURING = "during the step"
BEFORE_WAIT = "before the wait is stored"
WAITING = "while waiting"
BEFORE_CHECKPOINT = "before its outcome is stored"
AFTER_CHECKPOINT = "after the checkpoint"
BEFORE_RECORD = "before the record is stored"
AFTER_RECORD = "after the record is stored"
BEFORE_END = "before the end is stored"
BEFORE_CHILD = "before the child is stored"
AFTER_CHILD = "after the child is stored"

_WAITS = ("approval", "signal", "sleep", "standing")
_HAVE_THEIR_OWN_POINTS = ("tool", "notify", *_WAITS, e.EMIT, *e.CHILDREN)
_AFTER_A_COMMIT = (AFTER_ATTEMPT, AFTER_RECORD, AFTER_CHILD, AFTER_CHECKPOINT)
_ANSWERS = ("returned", "verified", "refused", "denied", "raised")


class Point(NamedTuple):
    """Named after the step, since parallel branches may number their steps in another order."""

    step: str
    moment: str
    time: int = 1  # which occurrence

    @property
    def stored(self) -> bool:
        """Whether the commit gets through."""
        return self.moment in (DURING, WAITING) or self.moment in _AFTER_A_COMMIT


class Points:
    """Finds the points that each commit of one run passes."""

    def __init__(self) -> None:
        self.passed: list[Point] = []
        self._seen: Counter[tuple[str, str]] = Counter()
        self._calling: set[int] = set()

    def of(self, entries: list[e.Entry], record: Record) -> list[Point]:
        points = []
        for step, moment in self._moments(entries, record):
            found = within(record, step), moment
            self._seen[found] += 1
            points.append(Point(*found, self._seen[found]))
        self.passed += points
        return points

    def _moments(self, entries: list[e.Entry], record: Record) -> Iterator[tuple[str, str]]:
        answered = set()
        for entry in entries:
            if isinstance(entry, e.Ended):
                yield "(the run)", BEFORE_END
            if isinstance(entry, e.Cancelling | e.Reviewed):
                name = "(the cancel)" if isinstance(entry, e.Cancelling) else "(the ledger)"
                yield from ((name, BEFORE_CHECKPOINT), (name, AFTER_CHECKPOINT))
            if isinstance(entry, e.Asked) and entry.kind not in _HAVE_THEIR_OWN_POINTS:
                yield label(entry.kind, entry.name), DURING
            if not isinstance(entry, e.Advanced | e.Opened | e.Finished):
                continue
            if entry.step >= len(record.steps):  # a replan in the same commit has dropped it
                continue
            asked = record.steps[entry.step].asked
            name = label(asked.kind, asked.name)
            if isinstance(entry, e.Advanced) and asked.kind in e.CHILDREN:
                if entry.phase == "attempted":
                    yield from ((name, BEFORE_CHILD), (name, AFTER_CHILD))
            elif isinstance(entry, e.Opened) and entry.child:
                pass  # it shares the child's commit
            elif isinstance(entry, e.Opened):
                yield from ((name, BEFORE_WAIT), (name, WAITING))
            elif isinstance(entry, e.Finished):
                if entry.step not in answered:
                    yield name, BEFORE_CHECKPOINT
                yield name, AFTER_CHECKPOINT
            elif entry.phase == "attempted" and asked.kind == e.EMIT:
                yield from ((name, BEFORE_RECORD), (name, AFTER_RECORD))
            elif entry.phase == "attempted":
                self._calling.add(entry.step)
                yield from ((name, BEFORE_ATTEMPT), (name, AFTER_ATTEMPT))
            elif entry.step in self._calling and entry.phase in _ANSWERS:
                self._calling.remove(entry.step)
                answered.add(entry.step)
                yield name, AFTER_CALL


def within(record: Record, step: str) -> str:
    """A child's steps are named with its agent."""
    return f"{record.event.agent}: {step}" if record.event.parent else step


def label(kind: str, name: str) -> str:
    return name if kind == "tool" else f"{kind} {name}".rstrip()
