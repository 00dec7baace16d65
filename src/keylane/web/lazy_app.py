"""FastAPI and Jinja are slow to import, and no event should wait for that at a start."""

import asyncio
import threading

from starlette.types import ASGIApp, Receive, Scope, Send

from keylane.settings import Settings


class OnFirstRequest:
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
