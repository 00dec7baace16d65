"""The HTTP server of every node: `/metrics`, `/healthz` and `/readyz`."""

import asyncio
import errno
import socket
import threading
from collections.abc import Iterable
from typing import Protocol

import uvicorn
import uvloop
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from keylane.errors import KeylaneError, UsageError
from keylane.settings import Settings

# How long a request in flight, or a page's open stream, may hold up a stop.
STOP_SECONDS = 2


class Probed(Protocol):
    def not_ready(self) -> list[str]: ...

    def unwell(self) -> list[str]: ...

    def collect(self) -> Iterable[Metric]: ...


class WebServer:
    """A `Service`. It takes its port at once, so that a node fails before it does any work."""

    name = "http"

    def __init__(self, address: str, node: Probed, api: bool = False) -> None:
        """With `api`, other paths get 503 until `mount`. No client would repeat a 404."""
        self._node = node
        self._scraping = threading.Lock()
        self._socket = _listen(address)
        self._app = Starlette(
            routes=[
                Route("/metrics", self._metrics),
                Route("/healthz", self._healthz),
                Route("/readyz", self._readyz),
            ]
        )
        if api:
            self._app.router.default = JSONResponse({"error": "The node is starting."}, 503)
        host = address.rpartition(":")[0] or "0.0.0.0"
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        self.ready = True
        self.stopping = threading.Event()  # a request that waits for something should answer now

    def mount(self, app: ASGIApp) -> None:
        """Give every other path to `app`. Its lifespan events are not run."""
        self._app.mount("/", app)

    def run(self, stop: threading.Event) -> None:
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            date_header=False,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        with self._socket:
            uvloop.run(_Uvicorn(config, stop, self.stopping).serve([self._socket]))

    def _metrics(self, _: Request) -> Response:
        with self._scraping:
            return Response(generate_latest(self._node), media_type=CONTENT_TYPE_LATEST)

    async def _healthz(self, _: Request) -> Response:
        if parts := self._node.unwell():
            return PlainTextResponse(f"cannot advance: {', '.join(parts)}\n", 503)
        return PlainTextResponse("ok\n")

    async def _readyz(self, _: Request) -> Response:
        if parts := self._node.not_ready():
            return PlainTextResponse(f"not ready: {', '.join(parts)}\n", 503)
        return PlainTextResponse("ready\n")


class OnFirstRequest:
    """FastAPI and Jinja are slow to import, and no event should wait for that at a start."""

    def __init__(self, settings: Settings, stopping: threading.Event) -> None:
        self._settings = settings
        self._stopping = stopping
        self._app: ASGIApp | None = None
        self._building = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._building:
            self._app = self._app or await asyncio.to_thread(self._build)
        await self._app(scope, receive, send)

    def _build(self) -> ASGIApp:
        from keylane.web.app import build_app

        return build_app(self._settings, self._stopping)


class _Uvicorn(uvicorn.Server):
    """Sleeps until `stop` is set, where uvicorn would wake ten times a second to look."""

    def __init__(
        self, config: uvicorn.Config, stop: threading.Event, stopping: threading.Event
    ) -> None:
        super().__init__(config)
        self._stop, self._stopping = stop, stopping

    async def main_loop(self) -> None:
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()

        def relay() -> None:
            self._stop.wait()
            self._stopping.set()
            loop.call_soon_threadsafe(stopped.set)

        threading.Thread(target=relay, name="http-stop", daemon=True).start()
        await stopped.wait()


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except (OSError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise KeylaneError(
                f"{address} is in use. Stop what listens there, or set KEYLANE_HTTP_ADDRESS to "
                "another host:port."
            ) from None
        raise UsageError(f"KEYLANE_HTTP_ADDRESS: cannot listen on {address}: {error}") from None
