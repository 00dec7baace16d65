"""The worker's end of a process in which runs go on apart."""

import asyncio
from typing import Any, Protocol

from keylane.calls.overruns import interval_for
from keylane.journal.changes import Change
from keylane.processes.deaths import Death
from keylane.worker.host import WorkerHost
from keylane.worker.starter import Helper, Starter
from keylane.worker.suspects import Suspect


class Owner(Protocol):
    host: WorkerHost
    starter: Starter

    def started(self) -> None: ...

    def share_out(self) -> None: ...

    def ended(self, process: "ApartProcess", death: Death) -> None: ...


class ApartProcess(Helper):
    """Its commits and queries pass through the worker, so it needs no connection and no lease."""

    module = "keylane.worker.apart_process"
    kind = "apart"
    shared = False
    idle_since = 0
    start_took = 0
    _given_at = _last_took = 0
    _free = True  # it has said that nothing of its last run is left
    _asked_for_room = False
    _cut_off = False  # it had runs when the lease ended

    def __init__(self, apart: Owner) -> None:
        self._apart, self._host = apart, apart.host
        self._began = apart.host.now()
        self.runs: dict[str, Suspect] = {}
        self._answering: set[asyncio.Future[Any]] = set()
        super().__init__(apart.starter)
        self.send("host", self._host.worker)

    @property
    def busy(self) -> bool:
        return self._cut_off

    @property
    def idle(self) -> bool:
        return self.ready and self._free and not (self.runs or self.stopping)

    @property
    def pace(self) -> int:
        """How long it takes over a run, as far as is known."""
        return max(self._last_took, self._host.now() - self._given_at if self.runs else 0)

    def give(self, suspect: Suspect) -> None:
        self.runs[suspect.run_id] = suspect
        self._free = self._asked_for_room = False
        host, self._given_at = self._host, self._host.now()
        self.send("take", suspect.journal, suspect.claim, host.lease.clock_offset, host.names)
        self.send("notify", suspect.run_id, suspect.claim, *suspect.mail)

    def ask_for_room(self) -> None:
        """Its run then goes back to the worker as soon as it is cleared."""
        if self.runs and not (self.shared or self._asked_for_room):
            self._asked_for_room = True
            self.send("make_room")

    def lose_lease(self) -> None:
        if not self.runs:
            self.stop()
        self._cut_off, self.runs, self.stopping = bool(self.runs), {}, True
        self.send("lose_lease")

    def on_ready(self) -> None:
        super().on_ready()
        assert self.child
        lease = self._host.lease_seconds
        self.child.watch(lease, interval_for(lease))
        self.idle_since = self._host.now()
        self.start_took = self.idle_since - self._began
        self._apart.started()

    def on_free(self, clean: bool) -> None:
        """What one suspect has left running must not convict the next."""
        if not (self.runs or self._cut_off):
            self._free, self.idle_since = True, self._host.now()
            self._last_took = self.idle_since - self._given_at
            if self.shared or not clean:
                self.stop()
            self._apart.share_out()

    def on_blocked(self) -> None:
        """One run's async call holds the others up. Those that are left then go on alone."""
        if not self.stopping:
            self.stopping, self.failure = True, "an async call blocked the loop that others needed"
            self.send("drain")
            self.loop.call_later(self._host.settings.grace_seconds, self.kill)

    def on_commit(self, number: int, change: Change) -> None:
        if suspect := self.runs.get(change.run_id):
            suspect.lingering = getattr(change.move, "state", None) == "lingering" or (
                suspect.lingering and not change.move
            )
            if change.move and not suspect.lingering:
                del self.runs[change.run_id]
        self._answer(number, self._host.commit(change))

    def on_query(self, number: int, name: str, parameters: dict[str, object]) -> None:
        self._answer(number, asyncio.create_task(self._host.pool.query(name, **parameters)))

    def on_confirm_lease(self, number: int) -> None:
        if not self._cut_off:
            self._answer(number, asyncio.create_task(self._host.confirm_lease()))

    def _answer(self, number: int, work: asyncio.Future[Any]) -> None:
        def answer(_: object) -> None:
            self._answering.discard(work)
            if not work.cancelled():
                error = work.exception()
                self.send("answer", number, None if error else work.result(), error)

        self._answering.add(work)
        work.add_done_callback(answer)

    def on_end(self, death: Death) -> None:
        for work in list(self._answering):
            work.cancel()
        self._apart.ended(self, death)
