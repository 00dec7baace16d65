"""The worker role: one lease after another."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import structlog
import uvloop

from keylane.agents.llm.models import Providers
from keylane.artifacts.store import Artifacts
from keylane.engine.calls import CallExecutor
from keylane.engine.lifespan import Lifespan
from keylane.journal.logs import listen_to
from keylane.project.model import Project
from keylane.project.renames import Names
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.pool import Pool
from keylane.store.reconnect import reconnecting
from keylane.store.renames import record_deployed_renames, record_renames
from keylane.worker.host import WorkerHost
from keylane.worker.late_results import LateResults
from keylane.worker.lease import in_own_thread, register
from keylane.worker.leaseholder import Leaseholder

LATE_SECONDS = 2  # to store the results of calls that have returned, even when the grace is over

log = structlog.get_logger()


class Worker:
    name = "worker"

    def __init__(self, settings: Settings, project: Project) -> None:
        self._settings = settings
        self._project = project
        listen_to(project.directory)
        self._artifacts = Artifacts(settings)
        self._models = Providers(settings, project)
        self._names = Names()
        self._host: WorkerHost | None = None
        self.entering = project.code.lifespan is not None  # until the lifespan is open

    @property
    def ready(self) -> bool:
        return bool(self._host and self._host.lease.connected)

    def run(self, stop: threading.Event) -> None:
        uvloop.run(self._serve(stop))

    async def _serve(self, stop: threading.Event) -> None:
        stopped = _as_future(stop)
        executor, pool = CallExecutor(), Pool(self._settings)
        late = LateResults(pool)
        take_lease = partial(reconnecting, self._settings, self.name, self._register, stop, pause=1)
        try:
            async with self._lifespan(executor, stop, stopped):
                while worker := await in_own_thread(take_lease):
                    log.info("worker started", worker=worker, deployment=self._project.deployment)
                    resources = self._names, self._artifacts, self._models, executor, pool
                    self._host = WorkerHost(self._settings, self._project, *resources, worker)
                    await Leaseholder(self._host).work(stopped, late)
                grace_left = await stopped + self._settings.grace_seconds - time.monotonic()
                await late.wait(max(grace_left, LATE_SECONDS))
        finally:
            executor.close()
            await pool.close()

    @asynccontextmanager
    async def _lifespan(
        self, executor: CallExecutor, stop: threading.Event, stopped: asyncio.Future[float]
    ) -> AsyncIterator[None]:
        if not (function := self._project.code.lifespan):
            yield
            return
        lifespan = Lifespan(function, executor)
        try:
            await lifespan.wait_entered(stopped)
            self.entering = False
            lifespan.on_end(stop.set)  # no run may start on what it has closed
            yield
            lifespan.check()
        finally:
            await lifespan.exit()

    def _register(self, db: Database) -> int:
        self._names = record_renames(db, self._project)
        worker = register(db, self._settings, self._project)
        record_deployed_renames(db, self._project)
        return worker


def _as_future(event: threading.Event) -> asyncio.Future[float]:
    """Its result is when the event was set."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[float] = loop.create_future()

    def wait() -> None:
        event.wait()
        if not loop.is_closed():
            loop.call_soon_threadsafe(future.set_result, time.monotonic())

    threading.Thread(target=wait, name="worker-stop", daemon=True).start()
    return future
