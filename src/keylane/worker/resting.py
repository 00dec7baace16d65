"""Large suspended runs that a worker keeps in memory, so that a wake need not replay them.

A resting run is suspended like any other: it has no slot and no owner, and any worker may claim it.
Its execution goes on only if the journal has since gained nothing that a replay would heed. It is
then in the state that it would be in had another branch kept it on the worker all along.
"""

from collections.abc import Awaitable, Callable

from keylane.clock import SECOND
from keylane.engine import resume
from keylane.engine.execution import Bookmark, Execution
from keylane.journal import entries as e

MAX_RUNS = 100
MAX_BYTES = 256 * 2**20
MAX_REST = 600 * SECOND
# What a run takes in memory: its record and its code each hold what its journal does.
BYTES_A_STORED_BYTE, BYTES_AN_OPEN_STEP = 3, 6000

# The rows past a bookmark, each with its number. A checkpoint comes without its text. There are
# none if an operator or a newer event has a request of the run.
ReadOn = Callable[[str, Bookmark], Awaitable[list[tuple[int, str | None]]]]


def _size(execution: Execution) -> int:
    stored = execution.recorder.journal_bytes + execution.values.cached_bytes
    return stored * BYTES_A_STORED_BYTE + len(execution.steps) * BYTES_AN_OPEN_STEP


class RestingRuns:
    def __init__(self, read_on: ReadOn) -> None:
        self._read_on = read_on
        self._runs: dict[str, tuple[Execution, int, int]] = {}  # with its size, and since when
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._runs)

    def keep(self, execution: Execution) -> None:
        """If there is no room, those go that are the quickest to replay."""
        self.drop(run_id := execution.record.event.run_id)
        self._runs[run_id] = execution, (size := _size(execution)), execution.host.now()
        self._bytes += size
        if size > MAX_BYTES:
            self.drop(run_id)
        while len(self._runs) > MAX_RUNS or self._bytes > MAX_BYTES:
            self.drop(min(self._runs, key=lambda each: len(self._runs[each][0].record.steps)))

    def _take(self, run_id: str) -> Execution | None:
        execution, size, _ = self._runs.pop(run_id, (None, 0, 0))
        self._bytes -= size
        return execution

    def drop(self, run_id: str) -> None:
        if execution := self._take(run_id):
            execution.stop_resting()

    def expire(self, now: int) -> None:
        for run_id in [each for each, it in self._runs.items() if it[2] < now - MAX_REST]:
            self.drop(run_id)

    def clear(self) -> None:
        for run_id in list(self._runs):
            self.drop(run_id)

    async def wake(self, run_id: str) -> Execution | None:
        """For a run that this worker has just claimed. None means that it must be replayed."""
        if not (execution := self._take(run_id)):
            return None
        woken = False
        try:
            woken = await self._catch_up(execution)
        finally:
            if not woken:
                execution.stop_resting()
        return execution if woken else None

    async def _catch_up(self, execution: Execution) -> bool:
        record, recorder, mark = execution.record, execution.recorder, execution.bookmark
        assert mark
        if await resume.changed_files(record.steps[number] for number in execution.replay.files):
            return False
        rows = await self._read_on(record.event.run_id, mark)
        if not (rows and execution.resting):
            return False
        others = [body for _, body in rows if body is not None]
        if len(rows) - len(others) != recorder.version - mark.version:
            return False  # it has gone on elsewhere
        try:
            notes = e.decode_journal(others)
        except ValueError:
            return False
        size = sum(len(body.encode()) for body in others)
        if not recorder.catch_up(notes, size):
            return False
        if recorder.journal_bytes > execution.host.max_journal_bytes:
            return False
        execution.claimed_again(Bookmark(rows[-1][0], 0, recorder.version))
        return True
