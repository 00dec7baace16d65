"""What the people and systems around a run answer when it waits for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from keylane.project.tools import Happened, NotHappened

Report = dict[str, Any]
Resolution = Happened | NotHappened | None


@dataclass(frozen=True)
class Script:
    """None, or a function that returns None, leaves the wait undecided."""

    approvals: bool | Callable[[Report], bool | None] | None = None
    signals: Mapping[str, Any] = field(default_factory=dict)
    effects: Resolution | Callable[[Report], Resolution] = None
    skip_sleeps: bool = True

    def approves(self, approval: Report) -> bool | None:
        answer = self.approvals(approval) if callable(self.approvals) else self.approvals
        if not isinstance(answer, bool | None):
            raise TypeError(f"approvals must give True, False or None, not {answer!r}")
        return answer

    def resolves(self, effect: Report) -> Resolution:
        answer = self.effects(effect) if callable(self.effects) else self.effects
        if not isinstance(answer, Happened | NotHappened | None):
            raise TypeError(f"effects must give Happened(), NotHappened() or None, not {answer!r}")
        return answer
