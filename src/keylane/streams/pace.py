"""How long a loop lingers for more input. A transaction costs milliseconds whatever its size."""

from dataclasses import dataclass

# Under steady load, transactions start this far apart on average. After a quieter spell, a few may
# start at once.
_INTERVAL = 0.025
_BURST = 3
# The broker writes a transaction's markers after it has answered, so it is given half as long
# again as the commit took. A transaction that starts too soon is retried after a fixed 20 ms.
_RETRY = 0.02
_LARGE_BATCH = 500  # records in a batch


@dataclass
class Pace:
    linger: float = 0  # seconds for which input always gathers
    busy_linger: float = 0  # the same, after a large batch
    batch: int = 4000  # records in one transaction, at most
    _last: int = 0
    _next_slot_at: float = 0
    _markers_done_at: float = 0

    def pause(self, now: float) -> float:
        """Seconds to wait, now that a record has come."""
        if self._last >= self.batch // 2:  # the loop is behind
            return 0
        linger = self.busy_linger if self._last >= _LARGE_BATCH else 0
        return max(self.linger, linger, self._next_slot_at - now, self._markers_done_at - now)

    def note(self, records: int, now: float) -> None:
        self._last = records
        if records >= self.batch // 2:
            self._next_slot_at = 0
        elif records:
            self._next_slot_at = max(self._next_slot_at, now - _BURST * _INTERVAL) + _INTERVAL

    def committed(self, began: float, now: float) -> None:
        self._markers_done_at = now + min((now - began) / 2, _RETRY)
