"""Ends a run's sleeps in the order in which they would have ended had a worker been there.

A run that resumes late finds several things due at once. Without this, the timer of an
`asyncio.wait_for` would beat a shorter sleep, or a decision that came in time.
"""

import asyncio

from keylane.engine.step import Step

RECHECK_SECONDS = 0.002


class DueTimers:
    def __init__(self, steps: dict[int, Step]) -> None:
        self._steps = steps
        self._due: list[tuple[int, int, asyncio.Future[None]]] = []

    def turn(self, step: Step, deadline: int) -> asyncio.Future[None]:
        loop = step.execution.loop
        if not self._due:
            loop.call_soon(self._release)
        turn: asyncio.Future[None] = loop.create_future()
        self._due.append((deadline, step.state.asked.step, turn))
        return turn

    def _release(self) -> None:
        self._due = [due for due in self._due if not due[2].cancelled()]
        if self._due and any(map(_reads_a_decision, self._steps.values())):
            asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._release)
            return
        due, self._due = self._due, []
        for _, _, turn in sorted(due):
            turn.set_result(None)


def _reads_a_decision(step: Step) -> bool:
    return step.mode == "busy" and step.state.asked.kind in ("approval", "signal")
