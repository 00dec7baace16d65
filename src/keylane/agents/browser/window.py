"""One run's browser context: its pages, its proxy, and its cookies and local storage."""

import asyncio
import tempfile
from collections import deque
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from playwright.async_api import BrowserContext, Dialog, Error, Page, Request

from keylane.agents.browser import actions
from keylane.agents.browser.chromium import shared_chromium
from keylane.agents.browser.proxy import EgressProxy
from keylane.errors import PermanentError

CONTEXT_SECONDS = 60  # to open or close one, for which Playwright has no limit
PAGE_MS = 30_000
QUIET_SECONDS = 0.1  # with no request under way, after which a page counts as loaded
MAX_SETTLE_SECONDS = 3
CHUNK = 12_000  # characters of a page in one result
MIN_HIDDEN_COOKIE = 16  # hiding shorter values would blank out ordinary words


class _Saved(msgspec.Struct):
    v: Literal[1]
    storage: Any


class Window:
    """Its methods raise Playwright's errors, unless they say otherwise."""

    _context: BrowserContext

    def __init__(self, allow_hosts: Iterable[str]) -> None:
        self._proxy = EgressProxy(allow_hosts)
        self._resources = AsyncExitStack()
        self._requests: set[Request] = set()
        self._dialogs: deque[str] = deque(maxlen=3)

    async def start(self, saved_state: str | None) -> None:
        browser = await self._resources.enter_async_context(shared_chromium().acquire())
        self._resources.callback(self._proxy.close)
        # Without the bypass rule, Chromium would go straight to loopback and link-local hosts.
        proxy: Any = {"server": await self._proxy.start(), "bypass": "<-loopback>"}
        try:
            storage = msgspec.json.decode(saved_state, type=_Saved).storage if saved_state else None
            async with asyncio.timeout(CONTEXT_SECONDS):
                self._context = await browser.new_context(
                    proxy=proxy, storage_state=storage, accept_downloads=False
                )
        except TimeoutError:
            raise Error("Chromium does not answer") from None
        except (Error, msgspec.DecodeError):  # their text may quote a cookie
            if not (saved_state and browser.is_connected()):
                raise Error("Chromium has stopped") from None
            raise PermanentError(
                "The session's cookies and local storage cannot be loaded. An operator can remove "
                "them with `keylane sessions delete`."
            ) from None
        self._resources.push_async_callback(self._context.close)
        self._context.set_default_timeout(PAGE_MS)
        self._context.on("request", lambda request: self._requests.add(request))
        self._context.on("requestfinished", lambda request: self._requests.discard(request))
        self._context.on("requestfailed", lambda request: self._requests.discard(request))
        self._context.on("dialog", self._accept)

    async def close(self) -> None:
        with suppress(Exception):  # Chromium may have crashed, or be frozen
            async with asyncio.timeout(CONTEXT_SECONDS):
                await self._resources.aclose()

    @property
    def has_page(self) -> bool:
        return bool(self._context.pages)

    @property
    def _page(self) -> Page:
        """The newest, so that a link which opens a tab is followed."""
        if not self.has_page:
            raise Error("the page has closed")
        return self._context.pages[-1]

    async def state(self) -> str:
        return msgspec.json.encode(_Saved(1, await self._context.storage_state())).decode()

    async def open(self, url: str) -> dict[str, Any]:
        earlier = self._context.pages
        self._proxy.take_failures()
        self._requests.clear()
        page = await self._context.new_page()  # the last one may have crashed, or be stuck
        try:
            response = await page.goto(url, wait_until="domcontentloaded")
        except Error as error:
            await page.close()
            failures = "; ".join(self._proxy.take_failures())
            raise Error(failures) if failures and "SOCKS" in error.message else error from None
        for each in earlier:
            await each.close()
        return {"status": response and response.status} | await self._settled()

    async def outline(self, offset: int) -> dict[str, Any]:
        return await self._chunk("outline", await self._page.aria_snapshot(mode="ai"), offset)

    async def text(self, offset: int) -> dict[str, Any]:
        text = await self._page.locator(":root").evaluate(
            "root => (root.innerText ?? root.textContent).toWellFormed()"
        )
        return await self._chunk("text", str(text), offset)

    async def prepare(self, action: str, target: str, value: str) -> actions.ReadyAction:
        return await actions.prepare(self._page, action, target, value)

    async def perform(self, action: actions.ReadyAction) -> dict[str, Any]:
        self._requests.clear()
        await action()
        with suppress(Error):  # it was done, whatever has become of the page
            return {"done": True} | await self._settled()
        return {"done": True}

    async def screenshot(self) -> Path:
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="keylane-"))
        path = Path(folder, "screenshot.png")
        await self._page.screenshot(path=path)
        return path

    async def without_cookies(self, text: str) -> str:
        """A page or a URL may repeat a cookie, and what the model is given is stored."""
        for cookie in await self._context.cookies():
            if len(value := cookie.get("value", "")) >= MIN_HIDDEN_COOKIE:
                text = text.replace(value, "[cookie]")
        return text

    async def _accept(self, dialog: Dialog) -> None:
        self._dialogs.append(dialog.message[:500])
        with suppress(Error):
            await dialog.accept()

    async def _settled(self) -> dict[str, Any]:
        """Give scripts a moment: a login is often a request that a click only starts."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SETTLE_SECONDS):
                quiet = 0
                while quiet < 2:
                    await asyncio.sleep(QUIET_SECONDS / 2)
                    quiet = 0 if self._requests else quiet + 1
        return await self._summary()

    async def _summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "url": (await self.without_cookies(self._page.url))[:2000],
            "title": (await self.without_cookies(await self._page.title()))[:500],
        }
        if failures := self._proxy.take_failures():
            summary["not_loaded"] = failures
        if dialogs := list(self._dialogs):
            self._dialogs.clear()
            summary["accepted_dialogs"] = [await self.without_cookies(each) for each in dialogs]
        return summary

    async def _chunk(self, name: str, whole: str, offset: int) -> dict[str, Any]:
        whole, start = await self.without_cookies(whole), max(offset, 0)
        chunk = await self._summary() | {name: whole[start : start + CHUNK]}
        return chunk | ({"next_offset": start + CHUNK} if start + CHUNK < len(whole) else {})
