"""The one Chromium that a worker's runs share. It runs only while they need it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from weakref import WeakKeyDictionary

import structlog
from playwright.async_api import Browser, async_playwright

from keylane.agents.browser.installation import installation
from keylane.errors import PermanentError, TransientError

IDLE_SECONDS = 60
DISABLED_FEATURES = (
    # These call Google: the first about every form that a page has.
    *("AutofillServerCommunication", "OptimizationHints", "NetworkTimeServiceQuerying"),
    *("Translate", "MediaRouter", "LensOverlay", "AimEnabled", "PreconnectToSearch"),
    # This list replaces Playwright's own, and Playwright counts on these being off.
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "PaintHolding"),
    *("HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "ThirdPartyStoragePartitioning"),
    "AvoidCorsURLLoaderRestartOnRedirect",
)
FLAGS = (
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--disable-features={','.join(DISABLED_FEATURES)}",
    # Nothing may go round the proxy: no UDP, and no name that Chromium resolves for itself.
    "--disable-quic",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# The worker's other variables hold its secrets.
PASSED_VARIABLES = ("PATH", "HOME", "TMPDIR", "LANG", "TZ", "XDG_CONFIG_HOME", "XDG_CACHE_HOME")

log = structlog.get_logger()


class Chromium:
    def __init__(self) -> None:
        self._browser: Browser | None = None
        self._resources = AsyncExitStack()
        self._lock = asyncio.Lock()
        self._users = 0
        self._idle: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Browser]:
        self._users += 1
        if self._idle:
            self._idle.cancel()
        try:
            # A run that is cancelled must not leave the others half a browser.
            yield await asyncio.shield(self._started())
        finally:
            self._users -= 1
            if not self._users:
                self._idle = asyncio.create_task(self._stop_when_idle())

    async def stop(self) -> None:
        async with self._lock:
            await self._end()

    async def _stop_when_idle(self) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        await asyncio.shield(self.stop())

    async def _end(self) -> None:
        self._browser = None
        with suppress(Exception):  # it may have crashed
            await self._resources.aclose()

    async def _started(self) -> Browser:
        async with self._lock:
            if not (self._browser and self._browser.is_connected()):
                await self._end()
                self._browser = await self._launch()
            return self._browser

    async def _launch(self) -> Browser:
        if problem := installation.problem():
            raise PermanentError(f"The browser cannot start: {problem}.")
        sandbox = installation.sandbox and os.geteuid() != 0  # Chromium has none for root
        try:
            playwright = await self._resources.enter_async_context(async_playwright())
            browser = await playwright.chromium.launch(
                executable_path=installation.program(),
                args=FLAGS,
                env={name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ},
                chromium_sandbox=sandbox,
                # The worker lets calls in flight finish first. Chromium ends when the worker does.
                handle_sigint=False,
                handle_sigterm=False,
                handle_sighup=False,
            )
        except Exception as error:
            log.error("Chromium did not start", cause=str(error)[-2000:])
            hint = " Where its sandbox cannot work, set KEYLANE_BROWSER_SANDBOX=false." * sandbox
            raise TransientError(f"Chromium did not start: see the worker's log.{hint}") from None
        return await self._resources.enter_async_context(browser)


_of_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, Chromium] = WeakKeyDictionary()


def shared_chromium() -> Chromium:
    """Playwright's objects belong to the loop that made them, and a worker has one for tools."""
    return _of_loop.setdefault(asyncio.get_running_loop(), Chromium())
