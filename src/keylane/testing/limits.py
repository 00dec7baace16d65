"""Rate limits in memory. A sandbox executes one run at a time, so its timer stands for the line."""

import itertools
from collections import defaultdict
from collections.abc import Callable

from keylane.calls.limits import PATIENCE, Denied, Granted, Limit
from keylane.clock import SECOND

MAX_GROWN_PAUSE = 30 * SECOND


class MemoryLimits:
    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._numbers = itertools.count(1)
        self._places: dict[str, dict[int, int]] = defaultdict(dict)  # the time of each, by number
        self._held_until: dict[str, int] = {}
        self._refusing: dict[str, tuple[int, int]] = {}  # since and until

    def may_be_paused(self, limit: Limit) -> bool:
        return limit.name in self._held_until

    async def ask(
        self, limit: Limit, step: str, run_id: str, since: int, pausable: bool
    ) -> Granted | Denied:
        now, places = self._now(), self._places[limit.name]
        if (until := self._held_until.get(limit.name, 0)) > now:
            return Denied(_bound(until, since), until, paused=True)
        if not limit.rate:
            return Granted(None, now)
        most, span = limit.rate.limit, limit.rate.seconds * SECOND
        if len(places) >= most and (until := sorted(places.values())[-most] + span) > now:
            return Denied(_bound(until, since), until, paused=False)
        places[number := next(self._numbers)] = now
        return Granted(number, now)

    async def leave(self, step: str) -> None:
        """There is no line to leave."""

    def settle(self, limit: Limit, place: int, made: bool) -> None:
        if made:
            self._places[limit.name][place] = self._now()
        else:
            del self._places[limit.name][place]

    async def pause(self, limit: Limit, seconds: float) -> bool:
        now, pause = self._now(), round(seconds * SECOND)
        since, latest = self._refusing.get(limit.name, (0, 0))
        since = since if now < latest + PATIENCE else now + pause
        until = now + max(pause, min((now - since) // 4, MAX_GROWN_PAUSE))
        self._refusing[limit.name] = since, max(latest, until)
        if holds := now - since < PATIENCE:
            self._held_until[limit.name] = max(self._held_until.get(limit.name, 0), until)
        return holds

    def answered(self, limit: Limit) -> None:
        self._refusing.pop(limit.name, None)


def _bound(until: int, since: int) -> int:
    return until + 600 * SECOND + (until - since if since else 0)
