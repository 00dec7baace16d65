"""The worker's own process: one lease after another, until it stops or must be replaced."""

import asyncio
import threading
import time
from functools import partial

import psycopg
import structlog
import uvloop

from keylane import metrics
from keylane.agents.browser.installation import require_browser
from keylane.agents.llm.models import Providers
from keylane.agents.llm.providers import unused_rates
from keylane.agents.mcp.addresses import require_servers
from keylane.artifacts.store import Artifacts
from keylane.calls.executor import CallExecutor
from keylane.processes.channel import Message
from keylane.processes.metrics import ChildMetrics
from keylane.processes.parent import Parent
from keylane.project.model import Project
from keylane.project.renames import Names
from keylane.project.sources import read_snapshot
from keylane.settings import Settings
from keylane.store.database import Database, DatabaseRefused, first_line
from keylane.store.outbox import keep_telling
from keylane.store.pool import Pool
from keylane.store.reconnect import reconnecting
from keylane.store.renames import record_deployed_renames, record_renames
from keylane.worker import hosting
from keylane.worker.host import WorkerHost
from keylane.worker.late_results import LateResults
from keylane.worker.lease import in_own_thread, register
from keylane.worker.leaseholder import Leaseholder
from keylane.worker.outline import outline_of
from keylane.worker.slow_imports import naming_a_slow_import
from keylane.worker.starter import Starter
from keylane.worker.tool_processes import ToolProcesses
from keylane.worker.vitals import Vitals

LATE_SECONDS = 2  # to store the results of calls that have returned, even when the grace is over
OWN_THREADS_FACTOR = 20  # users' code may start so many times `max_abandoned_threads` itself

log = structlog.get_logger()


def main() -> None:
    Parent().serve(_work)


def _work(parent: Parent) -> None:
    began, directory = time.monotonic(), parent.launch.directory
    snapshot = parent.launch.snapshot or read_snapshot(directory)
    parent.launch = parent.launch._replace(snapshot=snapshot)
    with naming_a_slow_import(directory, snapshot):
        project = hosting.load(parent)
    parent.send("loaded", outline_of(project), snapshot)
    loading = time.monotonic() - began
    while (message := parent.expect("prepare", "start", "stop"))[0] == "prepare":
        worker = Worker(parent, hosting.settings_of(message), project, loading)
        parent.send("prepared")
    if message[0] == "start":
        try:
            uvloop.run(worker.serve())
        except psycopg.Error as error:  # another process would meet it too
            raise DatabaseRefused(f"PostgreSQL refuses the worker: {first_line(error)}") from None


class Worker:
    def __init__(
        self, parent: Parent, settings: Settings, project: Project, loading: float
    ) -> None:
        """It checks the settings that the project needs. That took `loading` seconds to import."""
        require_browser(settings, project)
        require_servers(project, project.agents.values())
        self._parent, self._settings, self._project = parent, settings, project
        self._loading = loading
        self._artifacts = Artifacts(settings)
        self._models = Providers(settings, project)
        for warning in unused_rates(settings, project):
            log.warning(warning)
        self._names = Names()
        self._host: WorkerHost | None = None
        self._vitals: Vitals | None = None
        self._metrics = ChildMetrics()
        self._stop = threading.Event()

    async def serve(self) -> None:
        settings, stop, began = self._settings, self._stop, time.monotonic()
        stopped = _as_future(stop)
        self._retiring: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._executor = executor = CallExecutor()
        self._parent.follow(self._heard)
        telling = partial(keep_telling, partial(self._parent.send, "outbox"))
        threading.Thread(target=telling, name="outbox", daemon=True).start()
        pool = Pool(settings)
        late, helpers = LateResults(pool), None
        take_lease = partial(reconnecting, settings, "worker", self._register, stop, pause=1)
        try:
            async with hosting.lifespan_of(self._project, executor, stopped, stop.set):
                took = self._loading + time.monotonic() - began
                starter = Starter(self._parent.launch, settings, self._metrics, took)
                processes = ToolProcesses(starter)
                self._vitals = Vitals(settings.lease_seconds, executor, self._speak)
                watching = asyncio.create_task(self._watch())
                while not self._retiring.done() and (worker := await in_own_thread(take_lease)):
                    self._parent.send("leased", worker)
                    log.info("worker started", worker=worker, deployment=self._project.deployment)
                    resources = self._artifacts, self._models, executor, processes, pool
                    self._host = host = WorkerHost(
                        settings, self._project, self._names, *resources, worker
                    )
                    await Leaseholder(host, starter, late).work(stopped, self._retiring)
                watching.cancel()
                stop.set()
                grace_left = await stopped + settings.grace_seconds - time.monotonic()
                await late.wait(max(grace_left, LATE_SECONDS))
                helpers = asyncio.create_task(starter.stop_all())  # beside its lifespan's exit
        finally:
            if helpers:
                await helpers
            self._parent.send("metrics", self._metrics.collect())
            executor.close()
            await pool.close()

    def _heard(self, message: Message) -> None:
        if message[0] == "metrics":
            self._parent.send("metrics", self._metrics.collect())
        else:
            self._stop.set()

    def _speak(self) -> None:
        host = self._host
        ready = host and host.lease.connected and host.writer.working and not self._retiring.done()
        self._parent.send("alive", bool(ready))

    async def _watch(self) -> None:
        """For what only a new process cures."""
        assert self._vitals
        threads = self._executor.threads
        most = self._settings.max_abandoned_threads
        while True:
            await asyncio.sleep(0.1 if len(threads) >= most else 0.5)
            metrics.ABANDONED_THREADS.set(abandoned := threads.abandoned)
            own = threading.active_count() - len(threads)
            if abandoned >= most or (abandoned and threads.ran_out):
                self._retire(f"{abandoned} threads go on for calls that were cut off")
            elif own > OWN_THREADS_FACTOR * most + self._settings.worker_capacity:
                self._retire(f"the project's code has started {own} threads")
            if self._vitals.holds_up_runs:
                self._retire("an async call blocks the loop that others wait for")
                self._stop.set()  # they cannot finish, so they get no more than the grace

    def _retire(self, why: str) -> None:
        if not self._retiring.done():
            log.warning("the worker hands its runs over, and is replaced", cause=why)
            self._retiring.set_result(None)
            self._parent.send("retiring")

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
