"""The `web_browser_*` tools. Playwright is imported only when a run first uses one."""
