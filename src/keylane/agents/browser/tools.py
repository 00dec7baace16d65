"""The six tools, for one execution of a run. Their docstrings are what the model reads."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import structlog

from keylane.errors import PermanentError, TransientError
from keylane.project.model import Agent
from keylane.project.tools import Tool, tool

if TYPE_CHECKING:
    from keylane.agents.browser.window import Window

CALL_SECONDS = 60  # a page whose script never yields would hold a call for ever
STATE_SECONDS = 10
MAX_STATE_BYTES = 5_000_000
# Journals hold this text, and `approvals` looks for it in a replay, so it is a stored format.
NO_PAGE = (
    "No page is open, so nothing was done. A page is lost when the run pauses or moves to another "
    "worker. Call web_browser_open, then web_browser_observe for new references."
)

ActionName = Literal["click", "fill", "select", "check", "uncheck", "press", "hover"]
log = structlog.get_logger()
_closing: set[asyncio.Task[None]] = set()


class StateStore(Protocol):
    """Where cookies and local storage outlast the run. It is called on the tool loop."""

    async def browser_state(self) -> str | None: ...

    async def keep_browser_state(self, state: str) -> None: ...


class BrowserTools:
    """The tools run on the worker's tool loop. `get` and `close` may be called from any thread.

    The `store` is asked for the state at first, and gets each change before the call
    that made it returns. So no stored step is ahead of the stored state.
    """

    def __init__(self, agent: Agent, run_id: str, store: StateStore | None = None) -> None:
        self._state: str | None = None
        self._allow_hosts = agent.spec.browser.allow_hosts
        self._run_id = run_id
        self._store = store
        self._lock = asyncio.Lock()  # parallel calls share one page, so they go in order
        self._window: Window | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def get(self, name: str) -> Tool:
        found = Tool(getattr(self, name))
        found.name = found.former_name = name
        return found

    def close(self) -> None:
        """End the run's context, once the call in flight is over. It does not wait for that."""

        async def end() -> None:
            async with self._lock:
                await self._close_window()

        def begin() -> None:
            _closing.add(task := asyncio.create_task(end()))
            task.add_done_callback(_closing.discard)

        self._closed = True
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(begin)

    @tool(read_only=True)
    async def web_browser_open(self, url: str) -> dict[str, Any]:
        """Load a web page in the browser, in place of the present one.

        Args:
            url: A full http:// or https:// address.
        """
        if not re.match(r"(?i)https?://", url := url.strip()):
            raise PermanentError("Only a full http:// or https:// address can be opened.")
        async with self._using(opening=True) as window, _no_effect(window):
            return await window.open(url)

    @tool(read_only=True)
    async def web_browser_observe(self, offset: int = 0) -> dict[str, Any]:
        """List the page's elements, each with a reference such as e5 for web_browser_act.

        Args:
            offset: To go on with a long page, the `next_offset` of the last call.
        """
        async with self._using() as window, _no_effect(window):
            return await window.outline(offset)

    @tool(read_only=True)
    async def web_browser_read(self, offset: int = 0) -> dict[str, Any]:
        """Read the page's visible text.

        Args:
            offset: To go on with a long page, the `next_offset` of the last call.
        """
        async with self._using() as window, _no_effect(window):
            return await window.text(offset)

    async def web_browser_act(
        self, action: ActionName, target: str, value: str | None = None
    ) -> dict[str, Any]:
        """Do one thing to an element of the page.

        Args:
            action: What to do.
            target: The element's reference from the latest web_browser_observe, such as e5.
            value: The text to fill in, the option to select, or the key to press, such as Enter.
        """
        async with self._using() as window:
            async with _no_effect(window):
                ready = await window.prepare(action, target, value or "")
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    return await window.perform(ready)
            except Exception as error:
                cause = await _cause(window, error)
                raise RuntimeError(f"the {action} was begun, but not confirmed: {cause}") from None

    @tool(read_only=True)
    async def web_browser_screenshot(self) -> Path:
        """Store a picture of the page with the run, for a person to look at."""
        async with self._using() as window, _no_effect(window):
            return await window.screenshot()

    @tool(read_only=True)
    async def web_browser_close(self) -> dict[str, Any]:
        """Close the page. Cookies and local storage stay."""
        async with self._lock:
            await self._save_state()
            await self._close_window()
        return {"closed": True}

    @asynccontextmanager
    async def _using(self, *, opening: bool = False) -> AsyncIterator[Window]:
        self._loop = asyncio.get_running_loop()
        async with self._lock:
            if self._closed:
                raise PermanentError(NO_PAGE)
            if not (self._window and self._window.has_page):
                if not opening:
                    raise PermanentError(NO_PAGE)
                await self._close_window()
                self._window = await self._new_window()
            try:
                yield self._window
            except Exception:
                await self._save_state()
                raise
            await self._save_state()

    async def _new_window(self) -> Window:
        from playwright.async_api import Error

        from keylane.agents.browser.window import Window

        if self._store and not self._state:
            self._state = await self._store.browser_state()
        window = Window(self._allow_hosts)
        try:
            await window.start(self._state)
        except BaseException as error:
            await window.close()
            if isinstance(error, Error):
                raise TransientError(error.message) from None
            raise
        return window

    async def _close_window(self) -> None:
        window, self._window = self._window, None
        if window:
            await window.close()

    async def _save_state(self) -> None:
        if self._closed or not self._window:  # once closed, the run may be another worker's
            return
        try:
            async with asyncio.timeout(STATE_SECONDS):
                state = await self._window.state()
        except Exception:  # a page that has crashed or hangs leaves the earlier state standing
            log.warning("the browser's state cannot be read", run_id=self._run_id)
            return
        if len(state) > MAX_STATE_BYTES:
            log.warning("the browser's state is over 5 MB, and is not kept", run_id=self._run_id)
        elif state != self._state:
            if self._store:
                await self._store.keep_browser_state(state)
            self._state = state


@asynccontextmanager
async def _no_effect(window: Window) -> AsyncIterator[None]:
    """A failure in here did nothing. It is made permanent, because a retry would lose the page."""
    try:
        async with asyncio.timeout(CALL_SECONDS):
            yield
    except PermanentError:
        raise
    except Exception as error:
        raise PermanentError(await _cause(window, error)) from None


async def _cause(window: Window, error: Exception) -> str:
    """The first line only: the rest is Playwright's log of the call."""
    line = str(error).partition("\n")[0] or "the page does not respond"
    with suppress(Exception):
        async with asyncio.timeout(STATE_SECONDS):
            return await window.without_cookies(line)
    return "the browser has stopped"
