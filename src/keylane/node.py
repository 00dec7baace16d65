"""A node: its roles, each made of services with a thread each. The worker has a child process."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Self

import structlog
from prometheus_client import REGISTRY, Metric

from keylane import metrics
from keylane.errors import Mismatch, Unreachable
from keylane.service import Role, Service
from keylane.settings import Settings
from keylane.streams.replication import ReplicationWatch
from keylane.systemd import Watchdog
from keylane.tracing import current as tracing
from keylane.web.server import OnFirstRequest, WebServer
from keylane.web.tokens import Tokens

if TYPE_CHECKING:
    from keylane.identity.guard import IdentityGuard
    from keylane.project.model import Project
    from keylane.worker.supervisor import Supervisor

log = structlog.get_logger()

NEED_DATABASE = {Role.WORKER, Role.API}

# How long a service may take to hand over, besides the worker's grace for calls in flight.
HANDOVER_SECONDS = 20
# While a service is away at the start: the pause between attempts, and between equal log lines.
RETRY_SECONDS, REMINDER_SECONDS = 1, 30


class Node:
    """Runs from `start` to `stop`, or for the length of a `with` block.

    It installs no signal handler and sets up no logging, so it can run inside another program.
    """

    def __init__(
        self, settings: Settings, roles: Iterable[Role] = Role, worker: "Supervisor | None" = None
    ) -> None:
        """A `worker` that is given has begun to load the project already."""
        self._settings = settings
        self._roles = set(roles)
        self._worker = worker
        self._project: Project | None = None
        self._roles_of: dict[Service, set[Role]] = {}
        self._groups: list[_ServiceGroup] = []
        self._guard: IdentityGuard | None = None  # it checked the stores at the start, and goes on
        self._phase: str | None = "starting"
        # A stop signal raises in whoever waits on this. That could break an Event's lock.
        self._failures: queue.SimpleQueue[BaseException] = queue.SimpleQueue()
        self.address = settings.http_address

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Set up topics and tables and start every service, without waiting for `ready`.

        This waits for a store that is away, and for the project's lifespan to be entered. The
        probes answer meanwhile.
        """
        try:
            tracing.start()
            self._check_inputs()
            web = WebServer(self._settings.http_address, self, Role.API in self._roles)
            self.address = web.address
            watches = ReplicationWatch(self._settings, self.not_ready), Watchdog(self.unwell)
            self._begin([web, *watches], self._new_group())
            self._retry_until_reachable(self._prepare_stores)
            others = self._other_services(web)
            # Groups stop last to first, so the rest still carry the worker's last results.
            carrying, working = self._new_group(), self._new_group(self._settings.grace_seconds)
            self._begin(self._of({Role.WORKER}, [self._worker] if self._worker else []), working)
            # If the lifespan fails, no router has acted on this project.
            while self._worker and self._worker.entering:
                self.watch(0.02)
            self._begin([self._guard, *others] if self._guard else others, carrying)
        except BaseException:
            self.stop()
            raise
        self._phase = None

    def not_ready(self) -> list[str]:
        """The parts that are not doing their job now."""
        if self._phase:
            return [self._phase]
        return [name for group in self._groups for name in group.not_ready()]

    def unwell(self) -> list[str]:
        """The parts that a restart of the node might cure."""
        return [] if not self._worker or self._worker.well else [self._worker.name]

    def collect(self) -> "Iterable[Metric]":
        """Its metrics, with those of its children."""
        not_ready = self.not_ready()
        services = {(role, role.value): False for role in self._roles} if self._phase else {}
        for service, roles in {} if self._phase else self._roles_of.items():
            services |= {(role, service.name): service.name not in not_ready for role in roles}
        metrics.READY.clear()
        for (role, name), ready in services.items():
            metrics.READY.labels(role.value, name).set(ready)
        return self._worker.collect() if self._worker else REGISTRY.collect()

    def watch(self, seconds: float) -> None:
        """Wait for that long. A service's exception is raised here, at once."""
        try:
            failure = self._failures.get(timeout=seconds)
        except queue.Empty:
            return
        self._failures.put(failure)
        raise failure

    def wait_ready(self, timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        while parts := self.not_ready():
            if time.monotonic() > deadline:
                raise Unreachable(f"Not ready after {timeout:g} s: {', '.join(parts)}.")
            self.watch(0.02)

    def stop(self) -> None:
        self._phase = "stopping"
        for group in reversed(self._groups):
            group.stop()
        if self._worker:
            self._worker.close()
        tracing.flush()

    def _check_inputs(self) -> None:
        """A missing setting or a bad project is reported before anything is touched."""
        self._settings.kafka_client()
        if self._roles & NEED_DATABASE:
            self._settings.database()
        if Role.API in self._roles:
            Tokens(self._settings)
        if Role.WORKER in self._roles:
            from keylane.worker.supervisor import Supervisor

            settings = self._settings
            self._worker = self._worker or Supervisor(settings.directory, settings.hash_seed)
            self._project = self._worker.load()
            self._worker.prepare(settings)
        elif Role.ROUTER in self._roles:
            from keylane.project.loader import load_project

            self._project = load_project(self._settings.directory)

    def _retry_until_reachable(self, step: Callable[[], None]) -> None:
        """Any other failure, such as a wrong password, ends the start."""
        logged, remind_at = "", 0.0
        while True:
            try:
                return step()
            except Unreachable as outage:
                store = str(outage).partition(":")[0]  # the rest varies from attempt to attempt
                if store != logged or time.monotonic() > remind_at:
                    log.warning("waiting to start", cause=str(outage))
                    logged, remind_at = store, time.monotonic() + REMINDER_SECONDS
                self.watch(RETRY_SECONDS)
                if self._phase == "stopping":
                    raise

    # A role's modules are imported only where it runs: they cost time and memory.

    def _prepare_stores(self) -> None:
        """It starts over after an outage, so each step must be safe to repeat."""
        from keylane.identity.guard import IdentityGuard
        from keylane.streams.topics import ensure_topics

        ensure_topics(self._settings)
        schema = None
        if self._roles & NEED_DATABASE:
            from keylane.identity.database import SchemaCheck
            from keylane.store.migrate import migrate

            migrate(self._settings)
            schema = SchemaCheck(self._settings)
        with closing(IdentityGuard(self._settings, schema)) as guard:
            guard.verify()
        self._guard = guard
        if self._roles & NEED_DATABASE:
            from keylane.store.artifact_marks import join_artifact_store

            join_artifact_store(self._settings, worker=Role.WORKER in self._roles)

    def _other_services(self, web: WebServer) -> list[Service]:
        """Every service but the worker. A role with pages of its own mounts them on `web`."""
        services: list[Service] = []
        if Role.ROUTER in self._roles:
            from keylane.router.service import router_services

            assert self._project
            services += self._of({Role.ROUTER}, [*router_services(self._settings, self._project)])
        if Role.SCHEDULER in self._roles:
            from keylane.lanes.scheduler import scheduler_service

            export = tracing.tracer.export_run if tracing.tracer else None
            services += self._of({Role.SCHEDULER}, [scheduler_service(self._settings, export)])
        if Role.HEALTH in self._roles:
            from keylane.health.aggregator import aggregator_service

            services += self._of({Role.HEALTH}, [aggregator_service(self._settings)])
        if Role.HEALTH in self._roles and self._settings.temporal_address:
            from keylane.health.temporal.adapter import TemporalAdapter

            services += self._of({Role.HEALTH}, [TemporalAdapter(self._settings)])
        if self._roles & NEED_DATABASE:
            from keylane.operations.housekeeping import Housekeeper
            from keylane.transfer.emits import Emitter
            from keylane.transfer.intake import Intake
            from keylane.transfer.letters import LetterIndexer
            from keylane.transfer.outbox import Relay

            services.append(LetterIndexer(self._settings, prompt=Role.API in self._roles))
            copiers = Intake(self._settings), Relay(self._settings), Emitter(self._settings)
            own = self._project if Role.WORKER in self._roles else None
            services += self._of(NEED_DATABASE, [*copiers, Housekeeper(self._settings, own)])
            if own and own.schedules:
                from keylane.operations.schedules.ticker import Ticker

                services += self._of({Role.WORKER}, [Ticker(self._settings, own)])
        if self._roles & {Role.API, Role.HEALTH} and self._settings.database_url:
            from keylane.operations.no_worker import NoWorkerWatch

            services.append(NoWorkerWatch(self._settings))
        if Role.API in self._roles:
            from keylane.transfer.verdicts import Projector

            web.mount(OnFirstRequest(self._settings, web.stopping))
            services += self._of({Role.API}, [Projector(self._settings)])
        return services

    def _of(self, roles: set[Role], services: list[Service]) -> list[Service]:
        """Note which of this node's roles they serve."""
        self._roles_of |= dict.fromkeys(services, roles & self._roles)
        return services

    def _new_group(self, grace: float = 0) -> "_ServiceGroup":
        self._groups.append(_ServiceGroup(grace + HANDOVER_SECONDS))
        return self._groups[-1]

    def _begin(self, services: list[Service], group: "_ServiceGroup") -> None:
        for service in services:
            thread = threading.Thread(
                target=self._run, args=(service, group.stopping), name=service.name, daemon=True
            )
            thread.start()
            group.threads.append((service, thread))

    def _run(self, service: Service, stopping: threading.Event) -> None:
        try:
            service.run(stopping)
            if not stopping.is_set():
                raise RuntimeError(f"The {service.name} service returned before it was stopped")
        except BaseException as error:
            guard = None if self._phase or service is self._guard else self._guard  # if it runs
            if self._phase == "stopping":
                log.error("service failed while stopping", service=service.name, error=repr(error))
            elif guard and not stopping.is_set() and not isinstance(error, Mismatch):
                guard.await_check(stopping)
            self._failures.put(error)


class _ServiceGroup:
    """Services that stop together."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.stopping = threading.Event()
        self.threads: list[tuple[Service, threading.Thread]] = []

    def not_ready(self) -> list[str]:
        return [
            each.name for each, thread in self.threads if not (each.ready and thread.is_alive())
        ]

    def stop(self) -> None:
        self.stopping.set()
        deadline = time.monotonic() + self._timeout
        for service, thread in self.threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning("service did not stop in time", service=service.name)
