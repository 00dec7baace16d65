"""The service that watches a Temporal namespace and reports what it sees as receipts.

It stores nothing. After a restart, or on several nodes, it sends duplicates, which change no
verdict.
"""

import asyncio
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from keylane.errors import Unreachable, UsageError
from keylane.health.temporal.executions import RPC_TIMEOUT, describe, receipts_of
from keylane.messages.reading import EARLIEST
from keylane.messages.receipts import Receipt
from keylane.receipts import Receipts
from keylane.settings import PREFIX, Settings
from keylane.streams.clients import ThrottledLog

# Temporal lists an execution some time after it closes, and its clock is not ours.
OVERLAP = timedelta(minutes=2)
# Executions that are looked at together, and the least time that takes, to spare the namespace.
BATCH, PACE_SECONDS = 20, 0.1
_REFUSALS = (
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.NOT_FOUND,
)
# A failure to connect has no status, only the text of the client's own error.
_REFUSED_CONNECTION = re.compile(
    r'code: (?:Unauthenticated|PermissionDenied)(?:, message: "[^"]*")?'
    r"|InvalidCertificate\(\w+\)?"
    r"|AlertReceived\((?:\w*Certificate\w*|UnknownCA|AccessDenied)\)"
)

ExecutionId = tuple[str, str]  # Temporal's workflow id and run id


class TemporalAdapter:
    name = "temporal"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tls = _tls(settings)
        self._problems = ThrottledLog()
        self._client: Client | None = None
        self._started = self._closed_since = datetime.now(UTC)
        self._open: dict[ExecutionId, set[Receipt]] = {}
        self._closed: set[ExecutionId] = set()
        self._has_worked = False
        self.ready = False

    def run(self, stop: threading.Event) -> None:
        self._receipts = Receipts(self._settings)
        try:
            asyncio.run(self._run_until(stop))
        finally:
            self.ready = False
            with suppress(Unreachable):  # The next adapter sends them again.
                self._receipts.close(timeout=2)

    async def _run_until(self, stop: threading.Event) -> None:
        tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._catch_up())]
        while not stop.is_set():
            await asyncio.sleep(0.25)
            for task in tasks:
                if task.done():
                    task.result()

    async def _watch(self) -> None:
        while True:
            self.ready = await self._attempt(self._poll)
            await asyncio.sleep(self._settings.temporal_poll_seconds)

    async def _catch_up(self) -> None:
        """Executions that closed while no adapter was running, once, beside the watch."""
        while not (self._has_worked and await self._attempt(self._report_history)):
            await asyncio.sleep(self._settings.temporal_poll_seconds)

    async def _attempt(self, work: Callable[[Client], Awaitable[None]]) -> bool:
        """Whether it worked. An outage is waited out; a refusal at the start is a wrong setting."""
        address, namespace = self._settings.temporal_address, self._settings.temporal_namespace
        try:
            await work(await self._connected())
        except (RPCError, Unreachable) as error:
            if not self._has_worked and (refusal := _refusal(error)):
                raise UsageError(
                    f"Temporal at {address} refuses to list the namespace {namespace}: {refusal}. "
                    f"Check the {PREFIX}TEMPORAL_ settings."
                ) from None
            self._problems.report("outage", "Cannot watch Temporal", at=address, cause=str(error))
            # What was sent may not have been stored.
            self._open, self._closed = {execution: set() for execution in self._open}, set()
            return False
        self._has_worked = True
        return True

    async def _connected(self) -> Client:
        if self._client is None:
            key = self._settings.temporal_api_key
            try:
                self._client = await Client.connect(
                    self._settings.temporal_address or "",
                    namespace=self._settings.temporal_namespace,
                    api_key=key.get_secret_value() if key else None,
                    tls=self._tls,
                )
            except ValueError as error:
                raise UsageError(f"Check the {PREFIX}TEMPORAL_ settings: {error}") from None
            except RuntimeError as error:
                raise Unreachable(str(error)) from None
        return self._client

    async def _poll(self, client: Client) -> None:
        began = datetime.now(UTC)
        running = {each async for each in _listed(client, "ExecutionStatus = 'Running'")}
        since = _closed_after(self._closed_since - OVERLAP)
        closed = {each async for each in _listed(client, since)}
        await self._report(client, (running | closed | self._open.keys()) - self._closed)
        await asyncio.to_thread(self._receipts.flush)
        self._closed, self._closed_since = closed - self._open.keys(), began

    async def _report_history(self, client: Client) -> None:
        since = _closed_after(self._started - timedelta(days=self._settings.retention_days))
        page: list[ExecutionId] = []
        async for execution in _listed(client, since):
            page.append(execution)
            if len(page) == BATCH:
                await self._report(client, page)
                page.clear()
        await self._report(client, page)
        await asyncio.to_thread(self._receipts.flush)

    async def _report(self, client: Client, executions: Iterable[ExecutionId]) -> None:
        left = list(executions)
        for start in range(0, len(left), BATCH):
            reports = [self._report_one(client, each) for each in left[start : start + BATCH]]
            await asyncio.gather(*reports, asyncio.sleep(PACE_SECONDS))

    async def _report_one(self, client: Client, execution: ExecutionId) -> None:
        found = await describe(client, *execution)
        receipts = await receipts_of(client, found, datetime.now(UTC)) if found else set()
        sent = self._open.pop(execution, set())
        if found and found.close_time is None:
            self._open[execution] = receipts
        try:
            # Newest first, so that an ended run never shows as running.
            for receipt in sorted(receipts - sent, key=lambda each: each.at, reverse=True):
                self._receipts.send(receipt)
        except UsageError as error:
            self._problems.report("unusable", "Cannot report a workflow", cause=str(error))


def _refusal(error: RPCError | Unreachable) -> str | None:
    """What was refused, if it is the key, a certificate or the namespace. None for an outage."""
    if isinstance(error, RPCError):
        return (
            (error.message.rstrip(".") or error.status.name) if error.status in _REFUSALS else None
        )
    found = _REFUSED_CONNECTION.search(str(error))
    return found[0] if found else None


async def _listed(client: Client, query: str) -> AsyncIterator[ExecutionId]:
    async for execution in client.list_workflows(query, rpc_timeout=RPC_TIMEOUT):
        yield execution.id, execution.run_id


def _closed_after(moment: datetime) -> str:
    return f"CloseTime >= '{max(moment, EARLIEST):%Y-%m-%dT%H:%M:%SZ}'"


def _tls(settings: Settings) -> TLSConfig | bool:
    """On wherever a key or a certificate is given, unless it is explicitly turned off."""
    ca = _read("CA", settings.temporal_tls_ca)
    cert = _read("CERT", settings.temporal_tls_cert)
    key = _read("KEY", settings.temporal_tls_key)
    if (cert is None) != (key is None):
        raise UsageError(f"Set both {PREFIX}TEMPORAL_TLS_CERT and {PREFIX}TEMPORAL_TLS_KEY.")
    implied = bool(ca or cert or settings.temporal_api_key)
    if not (implied if settings.temporal_tls is None else settings.temporal_tls):
        return False
    return TLSConfig(server_root_ca_cert=ca, client_cert=cert, client_private_key=key)


def _read(name: str, path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise UsageError(f"{PREFIX}TEMPORAL_TLS_{name}: {cause}") from None
