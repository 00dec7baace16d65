"""Rate limits on calls: what a store of them does, and the place that one call holds.

A call arrives some time after its place was granted. So the place is first dated ahead, past the
last moment at which the call may begin, and is dated anew once the call has certainly arrived.
"""

import asyncio
import time
from typing import NamedTuple, Protocol

from keylane.calls.call import Call, NotMade
from keylane.clock import SECOND
from keylane.project.tools import Tool
from keylane.rates import Rate

BEGIN_WITHIN = 5 * SECOND  # of the grant, or the call needs another
DATED_AHEAD = 3 * BEGIN_WITHIN
MAX_TRANSIT_SECONDS = 5.0
# A provider that has refused everything for this long is taken to have no quota left.
PATIENCE = 300 * SECOND


class Limit(NamedTuple):
    name: str  # `tool` or `provider`, a space, and its name
    rate: Rate | None  # a provider with none may still ask for a pause
    transit: float  # seconds from a call's beginning by which it has arrived

    def words(self, paused: bool) -> str:
        if paused or not self.rate:
            return f"the {self.name}, which has asked for a pause"
        return f"the rate limit of the {self.name} ({self.rate})"


def transit(rate: Rate | None, least: float) -> float:
    """A tenth of the window, which is what a slow call then costs of the rate."""
    return min(max(rate.seconds / 10 if rate else 0, least), MAX_TRANSIT_SECONDS)


def tool_limit(tool: Tool, isolated: bool) -> Limit:
    rate = tool.rate
    return Limit(f"tool {tool.limited_as}", rate, transit(rate, 0.25 if isolated else 0.1))


class Granted(NamedTuple):
    place: int | None  # its number, if the limit has a rate
    at: int


class Denied(NamedTuple):
    deadline: int  # by which its turn should long have come
    until: int  # when to ask again, if the run has had no notification
    paused: bool  # for a provider's pause, and not for a rate


class Limits(Protocol):
    def may_be_paused(self, limit: Limit) -> bool:
        """If not, a call to a provider with no rate need not ask."""

    async def ask(
        self, limit: Limit, step: str, run_id: str, since: int, pausable: bool
    ) -> Granted | Denied:
        """A step that is denied stays in line, behind its tenant's with an earlier `since`.

        There a pause of its agent holds it, if its run was `pausable` when that last asked.
        """

    async def leave(self, step: str) -> None:
        """The step no longer waits."""

    def settle(self, limit: Limit, place: int, made: bool) -> None:
        """The place's call has arrived, or else will never be made."""

    async def pause(self, limit: Limit, seconds: float) -> bool:
        """Hold every call back, and say so, unless the provider's refusals outlast `PATIENCE`."""

    def answered(self, limit: Limit) -> None:
        """The provider has taken a request."""


class Place:
    def __init__(self, limits: Limits, limit: Limit, granted: Granted) -> None:
        self.begin_by = granted.at + BEGIN_WITHIN
        self._limits, self._limit, self._number = limits, limit, granted.place
        self._call: Call | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._followed_at = 0.0

    def follow(self, call: Call) -> None:
        self._call, self._followed_at = call, time.monotonic()
        self._look()

    def release(self) -> None:
        """Its step is done with it. A call that was cut off may still be on its way."""
        call = self._call
        if not call or isinstance(call.error, NotMade):
            self._settle(made=False)
        elif call.ended and not call.interrupted:
            self._settle(made=True)

    def _look(self) -> None:
        call, now, left = self._call, time.monotonic(), self._limit.transit
        if not call or self._number is None:
            return
        if call.began_at is not None:
            left -= now - call.began_at
        elif now - self._followed_at > BEGIN_WITHIN / SECOND:  # other calls block its loop
            call.withdraw()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._look)
        else:
            self._settle(made=not isinstance(call.error, NotMade))

    def _settle(self, made: bool) -> None:
        if self._timer:
            self._timer.cancel()
        number, self._number, self._call, self._timer = self._number, None, None, None
        if number is not None:
            self._limits.settle(self._limit, number, made)
