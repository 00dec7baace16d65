"""One run's browser context: its pages and the actions on them, its proxy, and its cookies."""

import asyncio
import re
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from playwright.async_api import BrowserContext, Dialog, Error, Locator, Page, Request

from keylane.agents.browser.chromium import shared_chromium
from keylane.agents.browser.proxy import EgressProxy
from keylane.errors import PermanentError

CONTEXT_SECONDS = 60  # to open or close one, for which Playwright has no limit
PAGE_MS = 30_000
READY_MS = 10_000  # for an element to become visible, still and uncovered
QUIET_SECONDS = 0.1  # with no request under way, after which a page counts as loaded
MAX_SETTLE_SECONDS = 3
CHUNK = 12_000  # characters of a page in one result
MIN_HIDDEN_COOKIE = 16  # hiding shorter values would blank out ordinary words

# No shortcuts: the clipboard, for one, is shared by every run.
KEYS = (
    *("Enter", "Tab", "Escape", "Space", "Backspace", "Delete", "Home", "End"),
    *("PageUp", "PageDown", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"),
)
_REFERENCE = re.compile(r"\W*(?:ref=)?((?:f\d+)?e\d+)\W*")
_OPTIONS = "list => [...list.options].filter(o => !o.disabled).map(o => [o.value, o.label])"
# A field of the same type refuses or empties the same values as the real one.
_ACCEPTS_VALUE = """(field, value) => {
    if (field.tagName != 'INPUT') return field.tagName != 'SELECT';
    if (/checkbox|radio|file|button|submit|reset|image/.test(field.type)) return false;
    const trial = Object.assign(document.createElement('input'), {type: field.type, value});
    return !/number|date|time|month|week|color/.test(field.type) || trial.value == value.trim();
}"""

ReadyAction = Callable[[], Awaitable[object]]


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

    async def prepare(self, action: str, target: str, value: str) -> ReadyAction:
        """Check all that can be checked before anything is done, or raise `PermanentError`."""
        page = self._page
        try:
            return await _check_action(await _element(page, target), action, value)
        except Error:
            raise _refused(
                f"{target} cannot take a {action} now: it is hidden, disabled, covered or of "
                "another kind. Call web_browser_observe to see the page"
            ) from None

    async def perform(self, action: ReadyAction) -> dict[str, Any]:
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


async def _element(page: Page, target: str) -> Locator:
    if reference := _REFERENCE.fullmatch(target):
        element = page.locator(f"aria-ref={reference[1]}")
        if await element.count():
            return element
    raise _refused(
        f"The page has no element {target!r}. Call web_browser_observe, and use one of its "
        "references, such as e5"
    )


async def _check_action(element: Locator, action: str, value: str) -> ReadyAction:
    await element.scroll_into_view_if_needed(timeout=READY_MS)
    match action:
        case "fill":
            if not (await element.is_editable() and await element.evaluate(_ACCEPTS_VALUE, value)):
                raise _refused("That element cannot be filled with this value")
            return partial(element.fill, value)
        case "select":
            await element.click(trial=True, timeout=READY_MS)
            return partial(element.select_option, await _option(element, value))
        case "press":
            if value not in KEYS:
                raise _refused(f"The value must be one of {', '.join(KEYS)}")
            return partial(element.press, value)
        case "check" | "uncheck":
            await element.set_checked(action == "check", trial=True, timeout=READY_MS)
            return partial(element.set_checked, action == "check")
        case "hover":
            await element.hover(trial=True, timeout=READY_MS)
            return element.hover
        case _:
            await element.click(trial=True, timeout=READY_MS)
            return element.click


async def _option(element: Locator, wanted: str) -> str:
    for option in await element.evaluate(_OPTIONS):
        if wanted in option:
            return str(option[0])
    raise _refused(f"That list has no option {wanted!r}")


def _refused(why: str) -> PermanentError:
    return PermanentError(f"{why}. Nothing was done.")
