"""The Chromium on PATH, kept from the network, and what the dashboard's tests do in it."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from keylane.agents.browser.chromium import FLAGS

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on PATH. On Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


def card(page, run_id):
    return page.locator("article", has=page.locator(f"a[title='{run_id}']"))


def button(place, text):
    """By its visible text: its accessible name goes on to name its item."""
    return place.get_by_role("button").filter(has_text=re.compile(rf"^\s*{re.escape(text)}\s*$"))


def press(place, text):
    """And look away, since a page holds back what would move things under the pointer."""
    found = button(place, text)
    found.click()
    look_away(found.page)


def look_away(page):
    page.mouse.move(0, 0)


def refresh(page):
    """Now, where the page would within two seconds."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
