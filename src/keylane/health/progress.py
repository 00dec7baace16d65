"""When a run last reported a milestone and value that it had not reported before."""

import hashlib
from bisect import bisect_right, insort
from datetime import datetime

from msgspec import Struct

REMEMBERED = 256
# A pair's first few reports and its last. The last says when to forget the pair, and the first
# one since the horizon when it was new.
_TIMES_KEPT = 4


class Pairs(Struct, array_like=True, gc=False):
    """The pairs that were reported most lately, by the receipts' own times.

    Reports up to the `horizon` are forgotten whenever they arrive, so a late duplicate is
    never taken for news.
    """

    times: dict[str, list[datetime]]
    horizon: datetime | None = None

    def add(self, milestone: str, value: int | float | str, at: datetime) -> None:
        if self.horizon and at <= self.horizon:
            return
        pair = _pair(milestone, value)
        times = self.times.get(pair)
        if times is None:
            self.times[pair] = [at]
        elif at not in times:
            insort(times, at)
            if len(times) > _TIMES_KEPT:
                del times[-2]

    def trim(self) -> None:
        if len(self.times) <= REMEMBERED:
            return
        horizon = self.horizon = sorted(t[-1] for t in self.times.values())[-REMEMBERED - 1]
        self.times = {pair: times for pair, times in self.times.items() if times[-1] > horizon}
        for times in self.times.values():
            if times[0] <= horizon:
                del times[: bisect_right(times, horizon)]

    def advanced_at(self) -> datetime | None:
        return max((times[0] for times in self.times.values()), default=self.horizon)


def _pair(milestone: str, value: int | float | str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    pair = f"{len(milestone)}:{milestone}{value}"
    return pair if len(pair) <= 24 else hashlib.blake2b(pair.encode(), digest_size=12).hexdigest()
