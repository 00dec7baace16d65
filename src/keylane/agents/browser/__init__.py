"""The `web_browser_*` tools. Playwright is imported only when a run first uses one."""

from keylane.agents.browser.installation import require_browser
from keylane.agents.browser.tools import BrowserTools

__all__ = ["BrowserTools", "require_browser"]
