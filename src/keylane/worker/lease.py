"""A worker's lease. It has a thread and a connection of its own, so no run can make it lapse."""

import asyncio
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

import psycopg
import structlog

from keylane import clock
from keylane.clock import SECOND
from keylane.engine.deploys import definition_of
from keylane.journal.changes import as_text
from keylane.project.fields.basics import Section
from keylane.project.model import Project
from keylane.project.plan import secret_schemas
from keylane.settings import Settings
from keylane.store.database import (
    OUTAGE,
    Database,
    first_line,
    listen,
    open_connection,
    scalar,
)
from keylane.store.flows import terms_of
from keylane.store.reconnect import reconnecting
from keylane.store.sql import SQL

log = structlog.get_logger()

T = TypeVar("T")
Notification = tuple[str, int, int, str | None]  # run id, the claim's commit, count, request


class Listener(Protocol):
    """Told, on the worker's loop, what the database has for this worker."""

    def work_may_be_ready(self, overdue: bool) -> None: ...
    def notified(self, notifications: list[Notification], rechecks: list[str]) -> None: ...

    def limit_engaged(self) -> None:
        """Steps have begun to wait for a rate limit, or a provider has asked for a pause."""

    def lease_regained(self) -> None:
        """It had run out, but nobody took its runs."""

    def lease_lost(self) -> None: ...


async def in_own_thread(work: Callable[[], T]) -> T:
    """For taking and ending a lease: the loop's few threads may all be waiting for a bucket."""
    with ThreadPoolExecutor(1) as thread:
        return await asyncio.wrap_future(thread.submit(work))


def register(db: Database, settings: Settings, project: Project) -> int:
    """Introduce the deployment if it is new, and take a lease. Returns the worker's id."""
    agents = [
        {
            "agent": agent.name,
            "slots": agent.spec.max_concurrent_runs,
            "terms": terms_of(agent.spec),
            "definition": as_text(
                {
                    "v": 1,
                    "type": agent.spec.type,
                    "description": agent.spec.description,
                    "concurrency": _set_fields(agent.spec.concurrency, "on_conflict"),
                    "rate_limit": agent.spec.rate_limit,
                    "priority": agent.spec.priority,
                    "tenant": _set_fields(agent.spec.tenant),
                    "stuck_after": agent.spec.health.stuck_after,
                    **definition_of(agent)._asdict(),
                    "secret_schemas": secret_schemas(agent),
                    "subject": agent.spec.subject,
                    "session": agent.spec.session and agent.spec.session.model_dump(),
                }
            ),
        }
        for agent in project.agents.values()
    ]
    parameters = {
        "deployment": project.deployment,
        "agents": as_text(agents),
        "name": f"{socket.gethostname()}:{os.getppid()}",  # its node
        "lease": int(settings.lease_seconds * SECOND),
    }
    while True:
        db.execute(SQL["introduce_deployment"], parameters)
        db.execute(SQL["complete_definitions"], parameters)
        # Retention may prune an old deployment just as it comes back.
        with suppress(psycopg.errors.ForeignKeyViolation):
            worker = int(scalar(db, SQL["register_worker"], parameters))
            db.execute(SQL["open_flows"])
            return worker


class Lease:
    def __init__(self, settings: Settings, deployment: str, worker: int) -> None:
        self._settings = settings
        self._seconds = settings.lease_seconds
        self._interval = min(1.0, self._seconds / 4)
        self._parameters = {
            "worker": worker,
            "deployment": deployment,
            "lease": int(self._seconds * SECOND),
        }
        self._valid_until = 0.0
        self._renewed = self._connected_since = 0.0
        self._ended = threading.Event()
        self._notified: set[str] = set()
        self.clock_offset = 0  # the database's clock, less this machine's
        self.fault: Exception | None = None

    @property
    def valid(self) -> bool:
        """Whether it is certain, by this machine's clock alone, that the lease has not expired."""
        return clock.uptime() < self._valid_until

    @property
    def connected(self) -> bool:
        return self.valid and self._connected_since > 0

    def start(self, listener: Listener) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(method, *arguments)

    def end(self) -> None:
        """Stop renewing, and give back whatever runs the worker still has."""
        self._ended.set()
        try:
            with open_connection(self._settings) as db:
                db.execute(SQL["release_worker"], self._parameters)
        except OUTAGE as error:
            log.warning("the lease is left to expire", cause=first_line(error))

    def _keep(self) -> None:
        outage, pause = partial(setattr, self, "_connected_since", 0), self._interval / 2
        try:
            reconnecting(self._settings, "lease", self._serve, self._ended, outage, pause)
        except Exception as fault:
            self.fault = fault
            self._lost()

    def _serve(self, db: Database) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(db.fileno(), selectors.EVENT_READ)
            self._listen(db, selector)

    def _lost(self) -> None:
        if not self._ended.is_set():
            self._valid_until = 0
            self._ended.set()
            self._tell(self._listener.lease_lost)

    def _listen(self, db: Database, selector: selectors.BaseSelector) -> None:
        db.add_notify_handler(lambda notice: self._notified.add(notice.payload))
        listen(db, self._settings)
        db.execute(SQL["limit_lock_wait"], {"milliseconds": str(int(self._interval * 500))})
        next_tick = 0.0
        while not self._ended.is_set():
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + self._interval
                # A long wait for a lock would delay the next renewal, so a later tick tries again.
                with suppress(psycopg.errors.LockNotAvailable):
                    self._tick(db)
            elif self._notified:
                reasons, self._notified = self._notified, set()
                self._tell(self._listener.work_may_be_ready, False)
                if "limits" in reasons:
                    self._tell(self._listener.limit_engaged)
                if reasons - {"", "limits"}:
                    self._read_notifications(db)
            elif selector.select(next_tick - time.monotonic()):
                db.pgconn.consume_input()
                while notice := db.pgconn.notifies():
                    self._notified.add(notice.extra.decode())

    def _tick(self, db: Database) -> None:
        """Renew, then look for everything that a lost notification would have announced."""
        asked, before = clock.uptime(), clock.now()
        renewed_at = scalar(db, SQL["renew_lease"], self._parameters)
        if renewed_at is None:
            self._lost()
            return
        after = clock.now()
        if not before <= renewed_at - self.clock_offset <= after:
            self.clock_offset = renewed_at - after
        if not self._connected_since or clock.uptime() - self._renewed > self._seconds:
            self._connected_since = clock.uptime()
        if self._renewed and not self.valid:
            self._tell(self._listener.lease_regained)
        self._renewed, self._valid_until = asked, asked + self._seconds
        self._tell(self._listener.work_may_be_ready, True)
        self._read_notifications(db)
        # After an outage every lease looks expired. The others get a whole lease to come back.
        if self.valid and asked - self._connected_since >= self._seconds:
            db.execute(SQL["take_over_expired"])

    def _read_notifications(self, db: Database) -> None:
        if notifications := db.execute(SQL["read_notifications"], self._parameters).fetchall():
            self._tell(self._listener.notified, notifications, [])
        if rechecks := db.execute(SQL["take_rechecks"], self._parameters).fetchall():
            self._tell(self._listener.notified, [], [run_id for (run_id,) in rechecks])


def _set_fields(section: Section | None, *always: str) -> dict[str, object] | None:
    if section is None:
        return None
    return section.model_dump(exclude_defaults=True) | section.model_dump(include=set(always))
